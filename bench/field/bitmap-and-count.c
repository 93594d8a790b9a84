//; want: Vectorize the intersection of two bitmaps and its population count.
//; memory: 262144
//; call: %intersect(mem, mem+65600, mem+131200, 0)
//; call: %intersect(mem, mem+65600, mem+131200, 1)
//; call: %intersect(mem, mem+65600, mem+131200, 7)
//; call: %intersect(mem, mem+65600, mem+131200, 16)
//; call: %intersect(mem, mem+65600, mem+131200, 37)
//; call: %intersect(mem, mem+65600, mem+131200, 131)
//; call: %intersect(mem+8, mem, mem+131200, 70)
//; bench: %intersect(mem, mem+65600, mem+131200, 4000)

long intersect(unsigned long *out, unsigned long *a, unsigned long *b, long n) {
  long count = 0;
  for (long i = 0; i < n; i++) {
    unsigned long both = a[i] & b[i];
    out[i] = both;
    count += __builtin_popcountl(both);
  }
  return count;
}
