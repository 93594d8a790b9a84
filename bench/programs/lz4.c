// Compresses prose with LZ4 at its fast and high settings, and expands it.
#include "workload.h"
#include <lz4.h>
#include <lz4hc.h>

enum { SIZE = 2 << 20 };

int main(void) {
  char *text = (char *)prose(SIZE), *packed = malloc(SIZE), *unpacked = malloc(SIZE);
  int size = 0, failed = 0;
  bench_start();
  for (int round = 0; round < 10; round++) failed |= !LZ4_compress_default(text, packed, SIZE, SIZE);
  size = LZ4_compress_HC(text, packed, SIZE, SIZE, LZ4HC_CLEVEL_DEFAULT);
  for (int round = 0; round < 80; round++) failed |= LZ4_decompress_safe(packed, unpacked, size, SIZE) != SIZE;
  bench_end();
  print_checksum(packed, size);
  return failed || memcmp(text, unpacked, SIZE) != 0;
}
