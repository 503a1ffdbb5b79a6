/* Stands in for a compiled MATLAB application, and with -DRUNTIME for the library that starts it.
   It prints what the real one depends on, then has Octave run the script. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int start(void);

#ifdef RUNTIME
int start(void) {
    const char *names[] = {"LD_LIBRARY_PATH", "HOME", "MCR_CACHE_ROOT"};
    for (int i = 0; i < 3; i++)
        fprintf(stderr, "%s=%s\n", names[i], getenv(names[i]));
    if (access(getenv("HOME"), W_OK) || access(getenv("MCR_CACHE_ROOT"), W_OK))
        return 9;
    execlp("octave-cli", "octave-cli", "--path", getenv("ARCHIVE"), "--eval", "app", NULL);
    return 127;
}
#else
int main(void) { return start(); }
#endif
