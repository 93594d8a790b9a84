// Compresses prose with zlib once, and expands it several times.
#include "workload.h"
#include <zlib.h>

enum { SIZE = 2 << 20 };

int main(void) {
  uint8_t *text = prose(SIZE), *packed = malloc(SIZE), *unpacked = malloc(SIZE);
  uLongf packed_size = SIZE, size = SIZE;
  bench_start();
  int failed = compress(packed, &packed_size, text, SIZE);
  for (int round = 0; round < 20; round++) failed |= uncompress(unpacked, &size, packed, packed_size);
  bench_end();
  print_checksum(packed, packed_size);
  return failed || memcmp(text, unpacked, SIZE) != 0;
}
