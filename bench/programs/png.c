// Decodes a PNG with stb_image.
#include "image.h"

enum { WIDTH = 512, HEIGHT = 384 };

int main(void) {
  stbi_write_png_to_func(append, NULL, WIDTH, HEIGHT, 4, picture(WIDTH, HEIGHT, 4), 0);
  return decode(40);
}
