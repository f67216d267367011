/* A preloaded getaddrinfo that knows only numbers and the lines "NAME ADDRESS" of the file $TEST_HOSTS.
   For the address "stall" it creates the file $TEST_STALLED, and never returns. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int getaddrinfo(const char *node, const char *service, const struct addrinfo *hints, struct addrinfo **found) {
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    struct addrinfo numeric = hints ? *hints : (struct addrinfo){0}, **end = found;
    numeric.ai_flags |= AI_NUMERICHOST;
    int status = real(node, service, &numeric, found);
    if (!status || !node) return status;
    char name[64], address[64];
    FILE *hosts = fopen(getenv("TEST_HOSTS"), "r");
    *found = NULL;
    while (fscanf(hosts, "%63s %63s", name, address) == 2) {
        if (strcmp(name, node)) continue;
        if (!strcmp(address, "stall")) {
            fclose(fopen(getenv("TEST_STALLED"), "w"));
            for (;;) pause();
        }
        if (!real(address, service, &numeric, end))
            while (*end) end = &(*end)->ai_next;
    }
    fclose(hosts);
    return *found ? 0 : EAI_NONAME;
}
