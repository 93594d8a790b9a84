// Each kernel here stands for a hot loop of a real codec or model.
#define FOR(i, n) for (int i = 0; i < (n); i++)
#define KERNEL __attribute__((noinline)) void
#define TIMED(rounds, call) (start(), ({ FOR(round, rounds) call; }), end())
#define FILL(array, value) FOR(i, sizeof array / sizeof *array) array[i] = (value)

__attribute__((import_module("bench"), import_name("start"))) void start(void);
__attribute__((import_module("bench"), import_name("end"))) void end(void);

// A value that the C compiler cannot see.
static int hidden(int value) { volatile int box = value; return box; }
#define HIDDEN(array) ((__typeof__(&array[0]))hidden((int)array))
