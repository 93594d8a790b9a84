//; want: A dynamic program, where each cell needs three neighbours: run several rows at once.
//; memory: 1048576
//; call: %distance(mem+4096, mem, mem+2048, 0, 5)
//; call: %distance(mem+4096, mem, mem+2048, 5, 0)
//; call: %distance(mem+4096, mem, mem+2048, 3, 2)
//; call: %distance(mem+4096, mem, mem+2048, 21, 37)
//; call: %distance(mem+4096, mem+4100, mem+2048, 21, 37)
//; bench: %distance(mem+4096, mem, mem+2048, 400, 500)

int distance(int *d, char *a, char *b, int m, int n) {
  int w = n + 1;
  for (int j = 0; j <= n; j++) d[j] = j;
  for (int i = 1; i <= m; i++) {
    d[i * w] = i;
    for (int j = 1; j <= n; j++) {
      int best = d[(i - 1) * w + j - 1] + (a[i - 1] != b[j - 1]);
      int above = d[(i - 1) * w + j] + 1, left = d[i * w + j - 1] + 1;
      if (above < best) best = above;
      if (left < best) best = left;
      d[i * w + j] = best;
    }
  }
  return d[m * w + n];
}
