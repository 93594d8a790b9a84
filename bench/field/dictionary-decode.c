//; want: Needs a gather, which 128-bit vectors lack.
//; memory: 262144
//; call: %decode(mem, mem+65600, mem+131200, 0)
//; call: %decode(mem, mem+65600, mem+131200, 1)
//; call: %decode(mem, mem+65600, mem+131200, 7)
//; call: %decode(mem, mem+65600, mem+131200, 16)
//; call: %decode(mem, mem+65600, mem+131200, 37)
//; call: %decode(mem, mem+65600, mem+131200, 131)
//; call: %decode(mem, mem+65600, mem+16, 70)
//; bench: %decode(mem, mem+65600, mem+131200, 4000)

void decode(int *out, unsigned char *codes, int *dictionary, long n) {
  for (long i = 0; i < n; i++) out[i] = dictionary[codes[i]];
}
