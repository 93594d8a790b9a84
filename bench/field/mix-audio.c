//; want: Vectorize to a saturating 16-bit add.
//; memory: 262144
//; call: %mix(mem, mem+65600, 0)
//; call: %mix(mem, mem+65600, 1)
//; call: %mix(mem, mem+65600, 7)
//; call: %mix(mem, mem+65600, 16)
//; call: %mix(mem, mem+65600, 37)
//; call: %mix(mem, mem+65600, 131)
//; call: %mix(mem+2, mem, 70)
//; bench: %mix(mem, mem+65600, 4000)

void mix(short *out, short *in, int n) {
  for (int i = 0; i < n; i++) {
    int sum = out[i] + in[i];
    if (sum > 32767) sum = 32767;
    if (sum < -32768) sum = -32768;
    out[i] = (short)sum;
  }
}
