//; want: Vectorize a widening sum of byte products.
//; memory: 262144
//; call: %dot(mem, mem+65601, 0)
//; call: %dot(mem, mem+65601, 1)
//; call: %dot(mem, mem+65601, 7)
//; call: %dot(mem, mem+65601, 16)
//; call: %dot(mem, mem+65601, 37)
//; call: %dot(mem, mem+65601, 131)
//; bench: %dot(mem, mem+65601, 4000)

int dot(signed char *a, signed char *b, long n) {
  int sum = 0;
  for (long i = 0; i < n; i++) sum += a[i] * b[i];
  return sum;
}
