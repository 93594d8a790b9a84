//; want: Vectorize 64-bit adds and the or of their overflow bits.
//; memory: 262144
//; call: %add(mem, mem+65600, mem+131200, 0)
//; call: %add(mem, mem+65600, mem+131200, 1)
//; call: %add(mem, mem+65600, mem+131200, 7)
//; call: %add(mem, mem+65600, mem+131200, 16)
//; call: %add(mem, mem+65600, mem+131200, 37)
//; call: %add(mem, mem+65600, mem+131200, 131)
//; call: %add(mem+8, mem, mem+131200, 70)
//; bench: %add(mem, mem+65600, mem+131200, 4000)

int add(long *out, long *a, long *b, long n) {
  long overflow = 0;
  for (long i = 0; i < n; i++) {
    long x = a[i], y = b[i], sum = (long)((unsigned long)x + (unsigned long)y);
    overflow |= (x ^ sum) & (y ^ sum);
    out[i] = sum;
  }
  return overflow < 0;
}
