//; want: Vectorize a minimum that carries its index.
//; memory: 262144
//; call: %smallest(mem, 0)
//; call: %smallest(mem, 1)
//; call: %smallest(mem, 7)
//; call: %smallest(mem, 16)
//; call: %smallest(mem, 37)
//; call: %smallest(mem, 131)
//; bench: %smallest(mem, 4000)

int smallest(int *values, int n) {
  int best = 0x7fffffff, where = -1;
  for (int i = 0; i < n; i++)
    if (values[i] < best) {
      best = values[i];
      where = i;
    }
  return where;
}
