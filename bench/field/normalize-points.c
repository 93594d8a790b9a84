//; want: Vectorize a square root and divisions over two arrays updated in place.
//; memory: 262144
//; setup: %fill(mem, 32768)
//; call: %normalize(mem, mem+65600, 0)
//; call: %normalize(mem, mem+65600, 1)
//; call: %normalize(mem, mem+65600, 7)
//; call: %normalize(mem, mem+65600, 16)
//; call: %normalize(mem, mem+65600, 37)
//; call: %normalize(mem, mem+65600, 131)
//; call: %normalize(mem+8, mem, 70)
//; bench: %normalize(mem, mem+65600, 4000)

void fill(double *p, long n) {
  for (long i = 0; i < n; i++) p[i] = (double)(i * 37 % 101 - 50) / 32;
}

void normalize(double *x, double *y, long n) {
  for (long i = 0; i < n; i++) {
    double length = __builtin_sqrt(x[i] * x[i] + y[i] * y[i] + 1e-9);
    x[i] /= length;
    y[i] /= length;
  }
}
