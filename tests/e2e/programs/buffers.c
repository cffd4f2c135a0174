// buffers PID FD: gives that socket the buffers that it would have got with rmem_max and wmem_max at 208 KiB.
// Those settings hold for the whole machine, so a test may not change them.
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    int bytes = 208 << 10;
    int theirs = syscall(SYS_pidfd_getfd, syscall(SYS_pidfd_open, atoi(argv[1]), 0), atoi(argv[2]), 0);
    return setsockopt(theirs, SOL_SOCKET, SO_RCVBUF, &bytes, sizeof bytes) ||
           setsockopt(theirs, SOL_SOCKET, SO_SNDBUF, &bytes, sizeof bytes);
}
