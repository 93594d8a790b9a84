//; want: Vectorize the outer loop; each sum keeps its order.
//; memory: 262144
//; setup: %fill(mem, 65536)
//; call: %convolve(mem, mem+65600, mem+131200, 12, 0)
//; call: %convolve(mem, mem+65600, mem+131200, 12, 1)
//; call: %convolve(mem, mem+65600, mem+131200, 12, 7)
//; call: %convolve(mem, mem+65600, mem+131200, 12, 16)
//; call: %convolve(mem, mem+65600, mem+131200, 12, 37)
//; call: %convolve(mem, mem+65600, mem+131200, 12, 131)
//; call: %convolve(mem+8, mem, mem+131200, 3, 30)
//; bench: %convolve(mem, mem+65600, mem+131200, 12, 4000)

void fill(float *p, long n) {
  for (long i = 0; i < n; i++) p[i] = (float)(i * 37 % 101 - 50) / 32;
}

void convolve(float *out, float *in, float *taps, int width, int n) {
  for (int i = 0; i < n; i++) {
    float sum = 0;
    for (int k = 0; k < width; k++) sum += in[i + k] * taps[k];
    out[i] = sum;
  }
}
