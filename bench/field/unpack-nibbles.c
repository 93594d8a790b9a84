//; want: Vectorize two interleaved stores.
//; memory: 262144
//; call: %unpack(mem, mem+65600, 0)
//; call: %unpack(mem, mem+65600, 1)
//; call: %unpack(mem, mem+65600, 7)
//; call: %unpack(mem, mem+65600, 16)
//; call: %unpack(mem, mem+65600, 37)
//; call: %unpack(mem, mem+65600, 131)
//; call: %unpack(mem, mem+20, 70)
//; bench: %unpack(mem, mem+65600, 4000)

void unpack(unsigned char *out, unsigned char *packed, long n) {
  for (long i = 0; i < n; i++) {
    unsigned char byte = packed[i];
    out[2 * i] = byte & 15;
    out[2 * i + 1] = byte >> 4;
  }
}
