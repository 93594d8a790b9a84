// Two inner loops over one array. No guard for the whole nest could pass, but each gains alone.
#include "timed.h"
KERNEL frames(unsigned char *pixels, unsigned char *grey, int bytes, int n, int count) {
  FOR(frame, count) {
    FOR(i, bytes) pixels[i]++;
    FOR(i, n) grey[i] = pixels[4 * i] + pixels[4 * i + 1];
  }
}

unsigned char pixels[400000], grey[100000];
void _start(void) { TIMED(1, frames(HIDDEN(pixels), HIDDEN(grey), hidden(400000), hidden(100000), hidden(300))); }
