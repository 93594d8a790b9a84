//; want: Vectorize differences of neighbours, with the previous value carried in a variable.
//; memory: 262144
//; call: %encode(mem, mem+65600, 0)
//; call: %encode(mem, mem+65600, 1)
//; call: %encode(mem, mem+65600, 7)
//; call: %encode(mem, mem+65600, 16)
//; call: %encode(mem, mem+65600, 37)
//; call: %encode(mem, mem+65600, 131)
//; call: %encode(mem, mem, 70)
//; bench: %encode(mem, mem+65600, 4000)

void encode(unsigned *out, int *in, long n) {
  int previous = 0;
  for (long i = 0; i < n; i++) {
    int value = in[i];
    int delta = (int)((unsigned)value - (unsigned)previous);
    out[i] = (unsigned)delta << 1 ^ (unsigned)(delta >> 31);
    previous = value;
  }
}
