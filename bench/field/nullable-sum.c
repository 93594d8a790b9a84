//; want: Vectorize a widening sum under a byte mask, and a count beside it.
//; memory: 262144
//; call: %sum_valid(mem, mem+65600, mem+131200, 0)
//; call: %sum_valid(mem, mem+65600, mem+131200, 1)
//; call: %sum_valid(mem, mem+65600, mem+131200, 7)
//; call: %sum_valid(mem, mem+65600, mem+131200, 16)
//; call: %sum_valid(mem, mem+65600, mem+131200, 37)
//; call: %sum_valid(mem, mem+65600, mem+131200, 131)
//; bench: %sum_valid(mem, mem+65600, mem+131200, 4000)

long sum_valid(long *count, int *values, unsigned char *valid, long n) {
  long sum = 0, seen = 0;
  for (long i = 0; i < n; i++)
    if (valid[i] & 1) {
      sum += values[i];
      seen++;
    }
  *count = seen;
  return sum;
}
