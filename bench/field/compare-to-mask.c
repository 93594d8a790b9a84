//; want: Vectorize: a column compared with a range gives a byte per row.
//; memory: 262144
//; call: %between(mem, mem+65600, -500000000, 900000000, 0)
//; call: %between(mem, mem+65600, -500000000, 900000000, 1)
//; call: %between(mem, mem+65600, -500000000, 900000000, 7)
//; call: %between(mem, mem+65600, -500000000, 900000000, 16)
//; call: %between(mem, mem+65600, -500000000, 900000000, 37)
//; call: %between(mem, mem+65600, -500000000, 900000000, 131)
//; call: %between(mem+8, mem, 0, 900000000, 70)
//; bench: %between(mem, mem+65600, -500000000, 900000000, 4000)

void between(unsigned char *keep, int *column, int low, int high, long n) {
  for (long i = 0; i < n; i++) keep[i] = column[i] >= low && column[i] <= high;
}
