/* Loops that hold the GIL, until the first byte of the file `stop` is set. Each returns 1 if all is well. */
#include <Python.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/rseq.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <ucontext.h>

static volatile char *flag(int stop) { return mmap(NULL, 1, PROT_READ, MAP_SHARED, stop, 0); }

/* Never reaches a safe point. It keeps values in vector registers and in errno meanwhile. */
int spin(int stop) {
    volatile char *stopped = flag(stop);
    double up = 0, down = 0;
    errno = 77;
    while (!*stopped) {
        up += 1, down -= 1;
        __asm__ volatile("" : "+x"(up), "+x"(down));
    }
    return up == -down && *(volatile int *)&errno == 77;
}

static volatile char *awaited;

static void await_flag(void) {
    while (!*awaited) {
    }
}

/* Calls `function` on a small stack, as a goroutine has. Returns whether the data right below is intact. */
static int call_on_stack(void (*function)(void), size_t size) {
    static char memory[1 << 16], zeros[sizeof memory];
    static ucontext_t caller, coroutine;
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = memory + sizeof memory - size, .ss_size = size};
    coroutine.uc_link = &caller;
    makecontext(&coroutine, function, 0);
    swapcontext(&caller, &coroutine);
    return memcmp(memory, zeros, sizeof memory - size) == 0;
}

int on_small_stack(int stop) {
    awaited = flag(stop);
    return call_on_stack(await_flag, 512);
}

static struct {
    int descriptor;
    const char *bytes;
    ssize_t length, written;
} job;

static void write_job(void) { job.written = write(job.descriptor, job.bytes, job.length); }

/* This and the next four return the number of bytes that one system call has transferred. */
int write_on_small_stack(int descriptor, const char *bytes, int length) {
    job.descriptor = descriptor, job.bytes = bytes, job.length = 0;
    /* The loader needs a large stack to bind `write`. */
    write_job();
    job.length = length;
    return call_on_stack(write_job, 1024) ? job.written : -1;
}

int write_with_pwritev2(int descriptor, char *bytes, int length) {
    struct iovec parts[] = {{bytes, length / 2}, {bytes + length / 2, length - length / 2}};
    return pwritev2(descriptor, parts, 2, -1, 0);
}

int write_with_sendmmsg(int descriptor, char *bytes, int length) {
    struct iovec parts[4];
    for (int index = 0; index < 4; index++)
        parts[index] = (struct iovec){bytes + index * (length / 4), length / 4};
    struct mmsghdr messages[] = {{{.msg_iov = parts, .msg_iovlen = 2}}, {{.msg_iov = parts + 2, .msg_iovlen = 2}}};
    return sendmmsg(descriptor, messages, 2, 0) == 2 ? messages[0].msg_len + messages[1].msg_len : -1;
}

/* It asks for more than the pipe holds, which must not make the call wait for more. */
int write_with_splice(int descriptor, char *bytes, int length) {
    int ends[2];
    if (pipe(ends) || fcntl(ends[1], F_SETPIPE_SZ, length) < 0 || write(ends[1], bytes, length) != length)
        return -1;
    int moved = splice(ends[0], NULL, descriptor, NULL, 2 * length, 0);
    close(ends[0]), close(ends[1]);
    return moved;
}

int read_with_readv(int descriptor, char *bytes, int length) {
    struct iovec parts[] = {{bytes, length / 2}, {bytes + length / 2, length - length / 2}};
    return readv(descriptor, parts, 2);
}

/* Waits inside a restartable sequence, as per-CPU allocators use. The kernel must leave it through its
   abort address whenever it has stopped watching over it. */
int in_restartable_sequence(int stop) {
    volatile char *stopped = flag(stop);
    struct rseq *area = (struct rseq *)((char *)__builtin_thread_pointer() + __rseq_offset);
    int watched = __rseq_size > 0;
#ifdef __aarch64__
    __asm__ volatile(".pushsection .data; .balign 32; 9: .long 0, 0; .quad 1f, 2f - 1f, 4f; .popsection\n"
                     "0: adrp x9, 9b; add x9, x9, :lo12:9b; str x9, %[current]\n"
                     "1: ldr x9, %[current]; cbz x9, 6f; ldrb w9, %[stopped]; cbz w9, 1b\n"
                     "2: b 5f\n"
                     "6: mov %w[watched], 0; b 5f\n"
                     ".long 0xd428bc00; 4: b 0b\n"
                     "5:"
                     : [watched] "+r"(watched), [current] "+m"(area->rseq_cs)
                     : [stopped] "m"(*stopped)
                     : "x9");
#else
    __asm__ volatile(".pushsection .data; .balign 32; 9: .long 0, 0; .quad 1f, 2f - 1f, 4f; .popsection\n"
                     "0: lea 9b(%%rip), %%rax; mov %%rax, %[current]\n"
                     "1: cmpq $0, %[current]; je 6f; cmpb $0, %[stopped]; je 1b\n"
                     "2: jmp 5f\n"
                     "6: xor %[watched], %[watched]; jmp 5f\n"
                     ".long %c[signature]; 4: jmp 0b\n"
                     "5:"
                     : [watched] "+r"(watched), [current] "+m"(area->rseq_cs)
                     : [stopped] "m"(*stopped), [signature] "i"(RSEQ_SIG)
                     : "rax", "cc");
#endif
    return watched;
}

static int count(void *counter) { return ++*(long *)counter, 0; }

/* Holds the lock of the queue of pending calls for much of the time. */
int queue_calls(int stop) {
    volatile char *stopped = flag(stop);
    static long queued, called;
    while (!*stopped) {
        queued += Py_AddPendingCall(count, &called) == 0;
        Py_MakePendingCalls();
    }
    Py_MakePendingCalls();
    return queued == called;
}

/* Serves pending calls only while the first byte of `stop` is 2. The value 1 ends the loop. */
int serve_calls_on_request(int stop) {
    volatile char *state = flag(stop);
    while (*state != 1)
        if (*state == 2)
            Py_MakePendingCalls();
    return 1;
}

static volatile sig_atomic_t handled;

static void sleep_in_handler(int number) {
    int saved_errno = errno;
    usleep(20000);
    handled++;
    errno = saved_errno;
}

/* Allocates, until a signal handler that sleeps has interrupted it a few times. */
int allocate_under_signals(void) {
    void *blocks[64] = {0};
    signal(SIGALRM, sleep_in_handler);
    for (handled = 0; handled < 3;) {
        int before = handled;
        ualarm(2000, 0);
        for (unsigned turn = 0; handled == before; turn++) {
            free(blocks[turn % 64]);
            blocks[turn % 64] = malloc(2000 + turn * 7919 % 9000);
        }
    }
    for (int index = 0; index < 64; index++)
        free(blocks[index]);
    return 1;
}
