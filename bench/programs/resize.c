// Shrinks and enlarges a picture with stb_image_resize.
#define STB_IMAGE_RESIZE_IMPLEMENTATION
#include "workload.h"
#include <stb_image_resize.h>

enum { WIDTH = 1024, HEIGHT = 768, SMALL_WIDTH = 400, SMALL_HEIGHT = 300 };

int main(void) {
  uint8_t *original = picture(WIDTH, HEIGHT, 4), *large = malloc(WIDTH * HEIGHT * 4);
  uint8_t *small = malloc(SMALL_WIDTH * SMALL_HEIGHT * 4);
  int ok = 1;
  bench_start();
  for (int round = 0; round < 8; round++) {
    ok &= stbir_resize_uint8(original, WIDTH, HEIGHT, 0, small, SMALL_WIDTH, SMALL_HEIGHT, 0, 4);
    ok &= stbir_resize_uint8(small, SMALL_WIDTH, SMALL_HEIGHT, 0, large, WIDTH, HEIGHT, 0, 4);
  }
  bench_end();
  print_checksum(large, WIDTH * HEIGHT * 4);
  return !ok;
}
