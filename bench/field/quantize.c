//; want: Vectorize a clamp, a conversion and a narrowing.
//; memory: 262144
//; setup: %fill(mem+65600, 4000)
//; call: %quantize(mem, mem+65600, 100.0, 0)
//; call: %quantize(mem, mem+65600, 100.0, 1)
//; call: %quantize(mem, mem+65600, 100.0, 7)
//; call: %quantize(mem, mem+65600, 100.0, 16)
//; call: %quantize(mem, mem+65600, 100.0, 37)
//; call: %quantize(mem, mem+65600, 100.0, 131)
//; bench: %quantize(mem, mem+65600, 100.0, 4000)

void fill(float *p, long n) {
  for (long i = 0; i < n; i++) p[i] = (float)(i * 37 % 101 - 50) / 32;
}

void quantize(signed char *out, float *in, float scale, long n) {
  for (long i = 0; i < n; i++) {
    float x = in[i] * scale;
    x = x < -127.0f ? -127.0f : x;
    x = x > 127.0f ? 127.0f : x;
    out[i] = (signed char)(int)x;
  }
}
