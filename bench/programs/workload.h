// Seeded inputs and a checksum, shared by the C drivers.
#include "bench.h"
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline unsigned below(unsigned bound) {
  static uint64_t state;
  state = state * 6364136223846793005 + 1442695040888963407;
  return (state >> 33) % bound;
}

// As in a language, a few letters and words are much commoner than the rest.
static inline unsigned skewed(unsigned bound) { return below(below(bound) + 1); }

static inline uint8_t *prose(size_t size) {
  enum { WORDS = 4096, LONGEST = 10 };
  static char words[WORDS][LONGEST + 1];
  char *text = malloc(size + LONGEST + 2);
  for (int word = 0; word < WORDS; word++)
    for (int i = below(LONGEST); i >= 0; i--) words[word][i] = 'a' + skewed(26);
  for (char *at = text; at < text + size; *at++ = below(12) ? ' ' : '\n')
    at = stpcpy(at, words[skewed(skewed(WORDS) + 1)]);
  return (uint8_t *)text;
}

// Smooth gradients, hard edges and a little noise, so that it compresses about as a photograph does.
static inline uint8_t *picture(int width, int height, int channels) {
  uint8_t *pixels = malloc((size_t)width * height * channels), *at = pixels;
  for (int y = 0; y < height; y++)
    for (int x = 0; x < width; x++)
      for (int c = 0; c < channels; c++) {
        int wave = abs((x * (c + 1) / 2 + y * (4 - c) / 3) % 320 - 160);
        int ring = (x * x + y * y) / 9000 % 3 * 30;
        *at++ = c == 3 ? 255 - ring : wave + ring + below(x / 64 % 2 ? 12 : 3);
      }
  return pixels;
}

static inline void print_checksum(const void *bytes, size_t size) {
  uint32_t hash = 0;
  for (size_t i = 0; i < size; i++) hash = hash * 31 + ((const uint8_t *)bytes)[i];
  printf("%zu bytes, checksum %08x\n", size, hash);
}
