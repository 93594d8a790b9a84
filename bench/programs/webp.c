// Encodes a picture as lossy WebP with libwebp, and decodes it several times.
#include "workload.h"
#include <src/webp/decode.h>
#include <src/webp/encode.h>

enum { WIDTH = 1024, HEIGHT = 768, QUALITY = 80, BYTES = WIDTH * HEIGHT * 4 };

int main(void) {
  uint8_t *original = picture(WIDTH, HEIGHT, 3), *pixels = malloc(BYTES), *file;
  bench_start();
  size_t size = WebPEncodeRGB(original, WIDTH, HEIGHT, WIDTH * 3, QUALITY, &file);
  for (int round = 0; round < 10; round++)
    if (!WebPDecodeRGBAInto(file, size, pixels, BYTES, WIDTH * 4)) return 1;
  bench_end();
  print_checksum(pixels, BYTES);
}
