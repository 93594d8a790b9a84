// Runs a batch of cases as aarch64 code. The argument is the time that a call may take, in
// milliseconds. Standard input is a script, in which ENTRY is an index into `looplift_entries`:
//
//   case INDEX MEMORY             Starts a case, and forgets the last one's sites and ranges.
//   read-only FROM TO
//   trap ENTRY OFFSET CODE
//   handler ENTRY RETURN HANDLER  A `try_call`'s return address and its handler, as offsets.
//   begin CHECK VERSION           Fills the arena. Version 0 is the original.
//   setup|call TRAMPOLINE ENTRY ARGUMENTS RESULTS, then IN_ARENA LOW HIGH for each argument
//
// Each `call` prints one line, which `emulator.rs` reads.

#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <ucontext.h>

#define GUARD (8ul << 30)
#define MAX_MEMORY (1ul << 30)
#define MAX_SLOTS 256
// STACK_OVERFLOW, the number of that trap code, is defined on the command line.

typedef struct { uint64_t key, value; } Pair;
typedef struct { Pair *pairs; size_t count; } Table;

extern uint64_t looplift_entries[];

static Table traps, handlers, read_only;
static uint8_t *arena, *pattern, *remembered;
static uint64_t memory, calls, detail, faulted, denied;
static const char *ending;
static sigjmp_buf escape;
static _Alignas(16) uint64_t slots[MAX_SLOTS][2];

static void require(int condition, const char *what) {
    if (!condition) {
        perror(what);
        _Exit(2);
    }
}

static uint64_t number(void) {
    uint64_t value;
    require(scanf("%lu", &value) == 1, "reading the script");
    return value;
}

static void put(Table *table, uint64_t key, uint64_t value) {
    table->pairs = realloc(table->pairs, (table->count + 1) * sizeof(Pair));
    require(table->pairs != NULL, "realloc");
    table->pairs[table->count++] = (Pair){key, value};
}

// The first value for `key`, or zero.
static uint64_t get(const Table *table, uint64_t key) {
    for (size_t at = 0; at < table->count; at++)
        if (table->pairs[at].key == key) return table->pairs[at].value;
    return 0;
}

static _Noreturn void stop(const char *how, uint64_t with) {
    ending = how;
    detail = with;
    siglongjmp(escape, 1);
}

static void on_signal(int signal, siginfo_t *info, void *context) {
    const mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
    faulted = signal == SIGSEGV || signal == SIGBUS;
    denied = faulted && (uint64_t)info->si_addr - (uint64_t)arena < memory;
    int near_stack_top = labs((long)((uint64_t)info->si_addr - machine->sp)) <= 4096;
    uint64_t code = faulted && near_stack_top ? STACK_OVERFLOW : get(&traps, machine->pc);
    stop(signal == SIGVTALRM ? "timeout" : code ? "trapped" : "crashed", code);
}

// The imports that docs/case-files.md lists.

uint64_t pure_hash(uint64_t value) {
    uint64_t product = (value + 1) * 0x9e3779b97f4a7c15ul;
    return product ^ product >> 32;
}

uint64_t observe(uint64_t value) {
    calls = pure_hash(calls ^ value);
    return value;
}

void observe_memory(const volatile uint8_t *bytes, uint64_t length) {
    for (uint64_t at = 0; at < length; at++) observe(bytes[at]);
}

void looplift_guard(void) {}

uint64_t throw_target(uint64_t payload, uint64_t return_address) {
    observe(~payload);
    uint64_t target = payload ? get(&handlers, return_address) : return_address;
    if (!target) stop("threw", payload);
    return target;
}

// Throws by returning to the handler, with the payload in the first result.
__asm__(".text\n.globl throw_if\n.type throw_if, %function\nthrow_if:\n"
        "str x0, [sp, #-16]!\nmov x1, x30\nbl throw_target\n"
        "mov x30, x0\nldr x0, [sp], #16\nmov x1, #0\nret\n");

static void start_case(uint64_t size) {
    require(!memory || mprotect(arena, memory, PROT_NONE) == 0, "mprotect");
    memory = size;
    pattern = realloc(pattern, memory + 1);
    remembered = realloc(remembered, memory + 1);
    require(pattern && remembered, "realloc");
    for (uint64_t at = 0; at < memory; at++) pattern[at] = (at + 1) * 2654435761ul >> 24;
    traps.count = handlers.count = read_only.count = 0;
    require(!memory || mprotect(arena, memory, PROT_READ | PROT_WRITE) == 0, "mprotect");
}

static void protect(int protection) {
    for (Pair *range = read_only.pairs; range < read_only.pairs + read_only.count; range++)
        require(mprotect(arena + range->key, range->value - range->key, protection) == 0, "mprotect");
}

// Reads a call and makes it, unless a setup has failed. Returns the slots of its results.
static Pair invoke(long milliseconds) {
    void (*trampoline)(uint64_t, void *) = (void *)looplift_entries[number()];
    uint64_t callee = looplift_entries[number()], arguments = number(), results = number();
    memset(slots, 0, (arguments + results) * sizeof *slots);
    for (uint64_t at = 0; at < arguments; at++) {
        uint64_t base = number() ? (uint64_t)arena : 0;
        slots[at][0] = base + number();
        slots[at][1] = number();
    }
    struct itimerval limit = {.it_value = {milliseconds / 1000, milliseconds % 1000 * 1000}};
    if (!ending && sigsetjmp(escape, 1) == 0) {
        setitimer(ITIMER_VIRTUAL, &limit, NULL);
        trampoline(callee, slots);
    }
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){0}, NULL);
    return (Pair){arguments, arguments + results};
}

static uint64_t first_change(void) {
    if (memcmp(arena, remembered, memory) == 0) return UINT64_MAX;
    uint64_t at = 0;
    while (arena[at] == remembered[at]) at++;
    return at;
}

int main(int argc, char **argv) {
    require(argc == 2, "expected a timeout");
    static char signal_stack[1 << 18];
    sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, NULL);
    const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGABRT, SIGVTALRM};
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    for (size_t at = 0; at < sizeof signals / sizeof *signals; at++)
        sigaction(signals[at], &action, NULL);
    arena = mmap(NULL, 2 * GUARD + MAX_MEMORY, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(arena != MAP_FAILED, "reserving the arena");
    arena += GUARD;

    uint64_t index = 0, check = 0, version = 0;
    for (char verb[16]; scanf("%15s", verb) == 1;) {
        if (strcmp(verb, "case") == 0) {
            index = number();
            start_case(number());
        } else if (strcmp(verb, "read-only") == 0) {
            uint64_t from = number();
            put(&read_only, from, number());
        } else if (strcmp(verb, "trap") == 0 || strcmp(verb, "handler") == 0) {
            uint64_t entry = looplift_entries[number()], offset = number(), value = number();
            if (verb[0] == 't') put(&traps, entry + offset, value);
            else put(&handlers, entry + offset, entry + value);
        } else if (strcmp(verb, "begin") == 0) {
            check = number();
            version = number();
            memcpy(arena, pattern, memory);
            calls = faulted = denied = 0;
            ending = NULL;
        } else if (strcmp(verb, "setup") == 0) {
            invoke(atol(argv[1]));
            if (ending) ending = "crashed";
        } else {
            protect(PROT_READ);
            Pair results = invoke(atol(argv[1]));
            protect(PROT_READ | PROT_WRITE);
            if (version == 0) memcpy(remembered, arena, memory);
            printf("%s %lu %lu %lu %lu %lu %lu %lu %lu", ending ? ending : "returned", index, check,
                   version, (uint64_t)arena, first_change(), calls, faulted, denied);
            if (ending) printf(" %lu", detail);
            for (uint64_t at = results.key; !ending && at < results.value; at++)
                printf(" %lu %lu", slots[at][0], slots[at][1]);
            putchar('\n');
        }
    }
    return 0;
}
