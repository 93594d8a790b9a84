//; want: Test in lanes, and store only the rows that pass.
//; memory: 262144
//; call: %select_less(mem, mem+65600, 1000, 0)
//; call: %select_less(mem, mem+65600, 1000, 1)
//; call: %select_less(mem, mem+65600, 1000, 7)
//; call: %select_less(mem, mem+65600, 1000, 16)
//; call: %select_less(mem, mem+65600, 1000, 37)
//; call: %select_less(mem, mem+65600, 1000, 131)
//; call: %select_less(mem+8, mem, 1000, 70)
//; bench: %select_less(mem, mem+65600, 1000, 4000)

long select_less(int *rows, int *column, int limit, long n) {
  long count = 0;
  for (long i = 0; i < n; i++) {
    rows[count] = (int)i;
    count += column[i] < limit;
  }
  return count;
}
