//; want: Vectorize the rounded average of byte pairs.
//; memory: 262144
//; call: %halve(mem, mem+65600, 0)
//; call: %halve(mem, mem+65600, 1)
//; call: %halve(mem, mem+65600, 7)
//; call: %halve(mem, mem+65600, 16)
//; call: %halve(mem, mem+65600, 37)
//; call: %halve(mem, mem+65600, 131)
//; call: %halve(mem, mem, 70)
//; bench: %halve(mem, mem+65600, 4000)

void halve(unsigned char *out, unsigned char *in, int n) {
  for (int i = 0; i < n; i++) out[i] = (in[2 * i] + in[2 * i + 1] + 1) >> 1;
}
