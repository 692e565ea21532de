/* The ARM side of arm.py: it loads libraries and calls their functions, on the memory of the test's process.

   A page of that memory is copied to the same address here when a function first touches it. What the function
   changed is copied back when it returns. So the arguments may point at anything, through any structs. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, WORDS = PAGE / 8, MOST_PAGES = 1 << 17 };

typedef struct {
    char library[1024], name[64];
    int64_t function; /* 0 asks for the address of `name` */
    int64_t integers[16];
    double floats[8];
} Request;

/* Integers and floats fill registers of their own, so this passes the arguments of any function that takes fewer. */
#define FOUR(x) x, x, x, x
#define FOUR_FROM(x, i) x[i], x[i + 1], x[i + 2], x[i + 3]
typedef int64_t Function(FOUR(FOUR(int64_t)), FOUR(double), FOUR(double));

static int test_memory;
static struct { uint64_t *address, before[WORDS]; } *pages;
static long page_count;
static atomic_flag fetching;

static void fail(const char *what, const void *detail) {
    fprintf(stderr, what, detail);
    _exit(1);
}

static void fetch_page(int number, siginfo_t *fault, void *context) {
    static _Thread_local int found; /* faults in a row on a page that was there: another thread may have fetched it */
    void *address = (void *)((uintptr_t)fault->si_addr / PAGE * PAGE);
    unsigned char resident;
    while (atomic_flag_test_and_set(&fetching)) {}
    if (!mincore(address, PAGE, &resident)) {
        if (++found > MOST_PAGES) fail("%p is protected\n", fault->si_addr);
    } else {
        found = 0;
        if (page_count == MOST_PAGES || pread(test_memory, pages[page_count].before, PAGE, (off_t)address) != PAGE)
            fail("%p is not the test's memory\n", fault->si_addr);
        /* Filled elsewhere, so that no other thread sees it empty. */
        void *copy = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        memcpy(copy, pages[page_count].before, PAGE);
        pages[page_count++].address = mremap(copy, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, address);
    }
    atomic_flag_clear(&fetching);
}

/* Only the words that changed: the test's process goes on using the rest of a page. */
static void return_pages(void) {
    for (; page_count; page_count--) {
        uint64_t *now = pages[page_count - 1].address, *before = pages[page_count - 1].before;
        for (long first = 0, end; first < WORDS; first = end + 1) {
            for (end = first; end < WORDS && now[end] != before[end];) end++;
            if (end > first && pwrite(test_memory, now + first, 8 * (end - first), (off_t)(now + first)) < 0)
                fail("%p cannot be written\n", now + first);
        }
        munmap(now, PAGE);
    }
}

/* As strict as macOS's, which glibc's is not. */
void *aligned_alloc(size_t alignment, size_t size) {
    void *memory;
    return size % alignment || posix_memalign(&memory, alignment, size) ? NULL : memory;
}

/* glibc's zeroes with `dc zva`. Under qemu 7, results go wrong when that is the first touch of a page. */
void *memset(void *memory, int byte, size_t size) {
    if (size) *(char *)memory = byte;
    for (size_t done = 1; done < size; done *= 2) memcpy((char *)memory + done, memory, done < size - done ? done : size - done);
    return memory;
}

static int64_t answer(const Request *r) {
    if (r->function)
        return ((Function *)r->function)(FOUR_FROM(r->integers, 0), FOUR_FROM(r->integers, 4), FOUR_FROM(r->integers, 8),
                                         FOUR_FROM(r->integers, 12), FOUR_FROM(r->floats, 0), FOUR_FROM(r->floats, 4));
    void *library = dlopen(r->library, RTLD_NOW);
    if (!library) fail("%s\n", dlerror());
    return (int64_t)dlsym(library, r->name);
}

int main(int count, char **arguments) {
    test_memory = atoi(arguments[1]);
    pages = malloc(MOST_PAGES * sizeof *pages);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = fetch_page, .sa_flags = SA_SIGINFO}, NULL);
    int64_t result = 0; /* the first says that this process is ready */
    for (Request request; write(1, &result, sizeof result) > 0 && fread(&request, sizeof request, 1, stdin);) {
        result = answer(&request);
        return_pages();
    }
}
