//; want: Vectorize 32-bit multiplies, shifts and a rotate.
//; memory: 262144
//; call: %hash(mem, mem+65600, 0)
//; call: %hash(mem, mem+65600, 1)
//; call: %hash(mem, mem+65600, 7)
//; call: %hash(mem, mem+65600, 16)
//; call: %hash(mem, mem+65600, 37)
//; call: %hash(mem, mem+65600, 131)
//; call: %hash(mem+4, mem, 70)
//; bench: %hash(mem, mem+65600, 4000)

void hash(unsigned *hashes, unsigned *keys, long n) {
  for (long i = 0; i < n; i++) {
    unsigned h = keys[i] * 0x9e3779b1u;
    h ^= h >> 15;
    hashes[i] = (hashes[i] << 5 | hashes[i] >> 27) ^ h * 0x2c1b3c6du;
  }
}
