// Replaces csmith's runtime header. That one needs printf, which takes Cranelift longer to compile
// than most of the generated programs do.
#include <float.h>
#include <limits.h>
#include <stdint.h>
#include <wasi/api.h>

// What safe_math.h, which comes with csmith, expects to be defined.
#define STATIC static
#define FUNC_NAME(name) (safe_##name)
#define UNDEFINED(value) (value)
#define LOG_INDEX
#define LOG_EXEC
#define assert(condition)
float fabsf(float), ldexpf(float, int);
double fabs(double), ldexp(double, int);
#include <csmith/safe_math.h>

#define printf(...) 0
#define platform_main_begin()
#define crc32_gentab()

// Inline, so that the loops which hash arrays have no call in them and can be optimized too.
static uint64_t crc32_context;
#define transparent_crc(value, name, print) \
  (crc32_context = crc32_context * 0x9e3779b97f4a7c15 + (uint64_t)(value))

static void platform_main_end(uint64_t hash, int print) {
  uint8_t text[17] = {[16] = '\n'};
  for (int i = 16; i--; hash >>= 4) text[i] = "0123456789abcdef"[hash & 15];
  __wasi_size_t written;
  (void)__wasi_fd_write(1, &(__wasi_ciovec_t){text, sizeof text}, 1, &written);
}
