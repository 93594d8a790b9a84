//; want: Vectorize a widening sum of absolute byte differences.
//; memory: 262144
//; call: %distance(mem, mem+65601, 0)
//; call: %distance(mem, mem+65601, 1)
//; call: %distance(mem, mem+65601, 7)
//; call: %distance(mem, mem+65601, 16)
//; call: %distance(mem, mem+65601, 37)
//; call: %distance(mem, mem+65601, 131)
//; bench: %distance(mem, mem+65601, 4000)

int distance(unsigned char *a, unsigned char *b, int n) {
  int sum = 0;
  for (int i = 0; i < n; i++) {
    int d = a[i] - b[i];
    sum += d < 0 ? -d : d;
  }
  return sum;
}
