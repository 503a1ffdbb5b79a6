/* A crowd of random walkers, in a program that saves itself.
 *
 *     walk STEPS [SAVE_EVERY]
 *
 * Each step appends a line to walk.log, and the end writes walk.result. The program saves to
 * walk.state every SAVE_EVERY steps and on SIGUSR1, and goes on from there if that file exists.
 */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

enum { WALKERS = 4096, MOVES_PER_STEP = 128 };

static struct {
    uint64_t step, random;
    int64_t position[WALKERS];
} state = {.random = 2027};

static volatile sig_atomic_t save_requested;

static void request_save(int signal_number) {
    (void)signal_number;
    save_requested = 1;
}

static void require(int succeeded, const char *what) {
    if (!succeeded) {
        perror(what);
        exit(1);
    }
}

static void load(void) {
    FILE *file = fopen("walk.state", "rb");
    if (file) {
        require(fread(&state, sizeof state, 1, file) == 1, "reading walk.state");
        fclose(file);
    }
}

static void save(FILE *log) {
    /* The log goes to disk first: ckptwrap pairs the state with the log as it is at the close. */
    require(fflush(log) == 0, "walk.log");
    FILE *file = fopen("walk.state", "wb");
    require(file && fwrite(&state, sizeof state, 1, file) == 1 && fclose(file) == 0, "walk.state");
}

static double advance(void) {
    double squares = 0;
    for (int walker = 0; walker < WALKERS; walker++) {
        for (int move = 0; move < MOVES_PER_STEP; move++) {
            state.random = state.random * 6364136223846793005u + 1442695040888963407u;
            state.position[walker] += state.random >> 63 ? 1 : -1;
        }
        squares += (double)state.position[walker] * (double)state.position[walker];
    }
    state.step++;
    return squares / WALKERS;
}

int main(int argc, char **argv) {
    uint64_t steps = argc > 1 ? strtoull(argv[1], NULL, 10) : 0;
    uint64_t save_every = argc > 2 ? strtoull(argv[2], NULL, 10) : 1000;
    if (!steps || !save_every) {
        fputs("usage: walk STEPS [SAVE_EVERY]\n", stderr);
        return 2;
    }
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = request_save, .sa_flags = SA_RESTART}, NULL);

    load();
    FILE *log = fopen("walk.log", "a");
    require(log != NULL, "walk.log");
    while (state.step < steps) {
        double spread = advance();
        fprintf(log, "step %" PRIu64 " mean square distance %.3f\n", state.step, spread);
        if (save_requested || state.step % save_every == 0) {
            save_requested = 0;
            save(log);
        }
    }
    require(fclose(log) == 0, "walk.log");

    FILE *result = fopen("walk.result", "w");
    require(result != NULL, "walk.result");
    for (int walker = 0; walker < WALKERS; walker++)
        fprintf(result, "%" PRId64 "\n", state.position[walker]);
    require(fclose(result) == 0, "walk.result");
    return 0;
}
