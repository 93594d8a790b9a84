//; want: Vectorize a byte swap of 32-bit words, walked by pointers.
//; memory: 262144
//; call: %swap(mem, mem+65600, 0)
//; call: %swap(mem, mem+65600, 1)
//; call: %swap(mem, mem+65600, 7)
//; call: %swap(mem, mem+65600, 16)
//; call: %swap(mem, mem+65600, 37)
//; call: %swap(mem, mem+65600, 131)
//; call: %swap(mem+4, mem, 70)
//; bench: %swap(mem, mem+65600, 4000)

void swap(unsigned *out, unsigned *in, long n) {
  while (n-- > 0) *out++ = __builtin_bswap32(*in++);
}
