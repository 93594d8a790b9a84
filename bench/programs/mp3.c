// Decodes MPEG-1 Layer III with minimp3. Any bits are valid Huffman data, so the frames hold
// ordinary side information and then noise.
#define MINIMP3_IMPLEMENTATION
#include "workload.h"
#include <minimp3.h>

// 192 kbit/s at 48 kHz in joint stereo: two granules of two channels.
enum { FRAMES = 500, FRAME_BYTES = 576, SIDE_BYTES = 4 + 32, PARTS = 4 };

static uint8_t stream[FRAMES * FRAME_BYTES];
static int16_t samples[FRAMES * MINIMP3_MAX_SAMPLES_PER_FRAME];
static size_t position;

static void put(int bits, unsigned value) {
  for (; bits--; position++) stream[position / 8] |= (value >> bits & 1) << (7 - position % 8);
}

static void put_frame(void) {
  put(32, 0xfffbb460);
  put(9 + 3 + 8, 0); // No bit reservoir, and no shared scale factors.
  for (int part = 0; part < PARTS; part++) {
    put(12, (FRAME_BYTES - SIDE_BYTES) * 8 / PARTS);
    put(9, 70 + below(30));  // Pairs of large values.
    put(8, 160 + below(12)); // Gain.
    put(4, below(16));       // Widths of the scale factors.
    put(1, 0);               // Long blocks.
    put(5, 15), put(5, 9 + below(4)), put(5, 5 + below(4)); // Huffman tables.
    put(4, 6), put(3, 5);                                   // The regions that use them.
    put(3, below(8));
  }
  for (int i = SIDE_BYTES; i < FRAME_BYTES; i++) put(8, below(256));
}

int main(void) {
  static mp3dec_t decoder;
  size_t count = 0;
  for (int frame = 0; frame < FRAMES; frame++) put_frame();
  bench_start();
  for (int round = 0; round < 20; round++) {
    mp3dec_frame_info_t info;
    mp3dec_init(&decoder);
    count = 0;
    for (size_t at = 0; at < sizeof stream; at += info.frame_bytes) {
      int length = mp3dec_decode_frame(&decoder, stream + at, sizeof stream - at, samples + count, &info);
      if (!length) return 1;
      count += length * info.channels;
    }
  }
  bench_end();
  print_checksum(samples, count * sizeof *samples);
}
