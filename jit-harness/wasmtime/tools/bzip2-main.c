// Compresses a megabyte of generated prose with libbzip2, expands it, and prints a hash.
#include "bench.h"
#include <bzlib.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SIZE = 1 << 20, WORDS = 4096, LONGEST = 10, BLOCK_SIZE_100K = 9 };

static char words[WORDS][LONGEST + 1], text[SIZE + LONGEST + 2], packed[SIZE], unpacked[SIZE];

void bz_internal_error(int code) { exit(code != 0); }

static unsigned below(unsigned bound) {
  static unsigned long long state;
  state = state * 6364136223846793005 + 1442695040888963407;
  return (state >> 33) % bound;
}

// As in a language, a few letters and words are much commoner than the rest.
static unsigned skewed(unsigned bound) { return below(below(bound) + 1); }

static void write_text(void) {
  for (int word = 0; word < WORDS; word++)
    for (int i = below(LONGEST); i >= 0; i--) words[word][i] = 'a' + skewed(26);
  for (char *at = text; at < text + SIZE; *at++ = below(12) ? ' ' : '\n')
    at = stpcpy(at, words[skewed(skewed(WORDS) + 1)]);
}

int main(void) {
  write_text();
  unsigned packed_size = SIZE, unpacked_size = SIZE, hash = 0;
  bench_start();
  int failed = BZ2_bzBuffToBuffCompress(packed, &packed_size, text, SIZE, BLOCK_SIZE_100K, 0, 0) ||
               BZ2_bzBuffToBuffDecompress(unpacked, &unpacked_size, packed, packed_size, 0, 0);
  bench_end();
  for (unsigned i = 0; i < packed_size; i++) hash = hash * 31 + packed[i];
  printf("%u bytes packed into %u, hash %08x\n", unpacked_size, packed_size, hash);
  return failed || unpacked_size != SIZE || memcmp(text, unpacked, SIZE) != 0;
}
