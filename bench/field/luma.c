//; want: Vectorize three interleaved byte fields.
//; memory: 262144
//; call: %luma(mem, mem+65600, 0)
//; call: %luma(mem, mem+65600, 1)
//; call: %luma(mem, mem+65600, 7)
//; call: %luma(mem, mem+65600, 16)
//; call: %luma(mem, mem+65600, 37)
//; call: %luma(mem, mem+65600, 131)
//; call: %luma(mem+5, mem, 70)
//; bench: %luma(mem, mem+65600, 4000)

void luma(unsigned char *gray, unsigned char *rgb, long n) {
  for (long i = 0; i < n; i++)
    gray[i] = (77 * rgb[3 * i] + 150 * rgb[3 * i + 1] + 29 * rgb[3 * i + 2] + 128) >> 8;
}
