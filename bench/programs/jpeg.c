// Decodes a JPEG with stb_image.
#include "image.h"

enum { WIDTH = 1024, HEIGHT = 768, QUALITY = 85 };

int main(void) {
  stbi_write_jpg_to_func(append, NULL, WIDTH, HEIGHT, 3, picture(WIDTH, HEIGHT, 3), QUALITY);
  return decode(25);
}
