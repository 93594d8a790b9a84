// Collects what stb_image_write encodes, and times stb_image decoding it.
#define STB_IMAGE_IMPLEMENTATION
#define STB_IMAGE_WRITE_IMPLEMENTATION
#define STBI_NO_STDIO
#define STBI_WRITE_NO_STDIO
#define STBI_NO_THREAD_LOCALS
#include "workload.h"
#include <stb_image.h>
#include <stb_image_write.h>

static uint8_t file[8 << 20];
static int file_size;

static void append(void *context, void *bytes, int size) {
  memcpy(file + file_size, bytes, size);
  file_size += size;
}

static int decode(int times) {
  int width, height, channels;
  uint8_t *pixels = NULL;
  bench_start();
  while (times--) {
    stbi_image_free(pixels);
    pixels = stbi_load_from_memory(file, file_size, &width, &height, &channels, 4);
    if (!pixels) return 1;
  }
  bench_end();
  print_checksum(pixels, width * height * 4);
  return 0;
}
