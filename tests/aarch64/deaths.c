// deaths CASE: dies in a way that only this architecture has. Built with
// -mbranch-protection=standard, and linked with tests/support/victim's library.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <ucontext.h>
#include <unistd.h>

#define APART __attribute__((noipa))
#define NO_TAIL_CALL __asm__ volatile("")

// Each faults on its argument: with the return address signed and in lr, then saved, then back in lr.
#define FUNCTION(name, before_save, before_return) \
    void name(void *);                             \
    __asm__(".globl " #name "\n.type " #name ", %function\n" #name ":\n"                     \
            ".cfi_startproc\npaciasp\n.cfi_negate_ra_state\n"                                \
            "sub sp, sp, #64\n.cfi_def_cfa_offset 64\n" before_save "\n"                     \
            "stp x29, x30, [sp]\n.cfi_offset x29, -64\n.cfi_offset x30, -56\nmov x29, sp\n"  \
            "ldp x29, x30, [sp]\n.cfi_restore x29\n.cfi_restore x30\n" before_return "\n"    \
            "add sp, sp, #64\n.cfi_def_cfa_offset 0\nautiasp\n.cfi_negate_ra_state\nret\n"   \
            ".cfi_endproc\n.size " #name ", . - " #name);
FUNCTION(in_prologue, "str xzr, [x0]", "")
FUNCTION(in_epilogue, "", "ldr x0, [x0]")

APART void in_leaf(void *address) { *(volatile int *)address = 1; }
APART void in_body(void *address) { getpid(); *(volatile int *)address = getpid(); }
APART void caller(void (*callee)(void *), uint64_t argument) { callee((void *)argument); NO_TAIL_CALL; }

static void leaf(void) { caller(in_leaf, 0x18); }
static void body(void) { caller(in_body, 0x18); }
static void prologue(void) { caller(in_prologue, 0x18); }
static void epilogue(void) { caller(in_epilogue, 0x18); }
static void null_call(void) { caller(NULL, 0); }
static void tagged(void) { caller(in_leaf, 0x5a00000000000018); }

// Register n holds 0x1000 + n.
#define FILL ".irp n, 1,2,3,4,5,6,7,9,10,11,12,13,14,15,16,17,19,20,21,22,23,24,25,26,27,28\n" \
             "mov x\\n, #0x1000 + \\n\n.endr\n"
APART void *spin_filled(void *flag) {
    __asm__ volatile("mov x0, %0\n" FILL "str w1, [x0]\n1: b 1b" ::"r"(flag));
    return NULL;
}
APART void fault_filled(void *unused) { __asm__ volatile("mov x0, #0x18\n" FILL "str xzr, [x0]"); }
static void registers(void) {
    static volatile int started;
    pthread_t thread;
    pthread_create(&thread, NULL, spin_filled, (void *)&started);
    while (!started) usleep(1000);
    caller(fault_filled, 0);
}

APART void on_signal(int signal) { caller(in_leaf, 0x18); NO_TAIL_CALL; }
APART void interrupted(void) { raise(SIGUSR1); NO_TAIL_CALL; }
static void in_handler(void) {
    signal(SIGUSR1, on_signal);
    interrupted();
}

APART void forge(void *unused) {
    getpid();
    ((volatile uint64_t *)__builtin_frame_address(0))[1] ^= 0x0055000000000000;
}
static void forged_return(void) { caller(forge, 0); }

static void tag_mismatch(void) {
    enum { WITH_TAGS = 0x20 };  // PROT_MTE
    if (prctl(PR_SET_TAGGED_ADDR_CTRL, PR_TAGGED_ADDR_ENABLE | PR_MTE_TCF_SYNC, 0, 0, 0)) exit(3);
    void *page = mmap(0, 1, PROT_READ | PROT_WRITE | WITH_TAGS, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    caller(in_leaf, (uint64_t)page | 0x0300000000000000);
}

// With the longest vectors in use, the signal frame outgrows `ucontext_t`.
enum { LONGEST_VECTOR = 256 };
static void use_longest_vectors(void) {
    if ((prctl(PR_SVE_SET_VL, LONGEST_VECTOR) & 0xffff) != LONGEST_VECTOR) exit(3);
    __asm__ volatile(".arch_extension sve\nindex z0.b, #0, #1" ::: "v0");
}

APART void recurse(void *unused) { recurse(unused); NO_TAIL_CALL; }
static void *overflow_thread(void *unused) {
    use_longest_vectors();
    caller(recurse, 0);
    return NULL;
}
static void sve_overflow(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, overflow_thread, NULL);
    pthread_join(thread, NULL);
}

// A host that recovers on its own stack gets a copy of that frame, and its vectors back afterwards.
static void skip(int signal, siginfo_t *info, void *context) {
    ((ucontext_t *)context)->uc_mcontext.pc += 4;
    __asm__ volatile(".arch_extension sve\ndup z0.b, #0" ::: "v0");
}
static void sve_recovery(void) {
    static uint8_t after[LONGEST_VECTOR];
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = skip, .sa_flags = SA_SIGINFO}, NULL);
    use_longest_vectors();
    __asm__ volatile(".arch_extension sve\nindex z0.b, #0, #1\nstr xzr, [%0]\nstr z0, [%1]"
                     ::"r"(0x18L), "r"(after) : "v0", "memory");
    for (int i = 0; i < LONGEST_VECTOR; i++)
        if (after[i] != i) exit(4);
}

void victim_take(const char *step);

int main(int count, char **arguments) {
    victim_take("init");
#define CASE(name) if (!strcmp(arguments[1], #name)) return name(), 0;
    CASE(leaf) CASE(body) CASE(prologue) CASE(epilogue) CASE(null_call) CASE(tagged) CASE(registers)
    CASE(in_handler) CASE(forged_return) CASE(tag_mismatch) CASE(sve_overflow) CASE(sve_recovery)
    return 2;
}
