//; want: Test in lanes, so that no branch depends on one element.
//; memory: 262144
//; call: %compact(mem, mem+131136, 0, 0)
//; call: %compact(mem, mem+131136, 0, 63)
//; call: %compact(mem, mem+131136, 0, 64)
//; call: %compact(mem, mem+131136, 0, 131)
//; call: %compact(mem, mem, 0, 300)
//; call: %compact(mem+8, mem, 0, 300)
//; bench: %compact(mem, mem+131136, 0, 30000)

long compact(int *out, int *in, int limit, long n) {
  long count = 0;
  for (long i = 0; i < n; i++)
    if (in[i] < limit) out[count++] = in[i];
  return count;
}
