/* Has one loaded library call another function than the one that it imports. No other is affected. */

#include "gpu.h"

#include <link.h>
#include <string.h>
#include <sys/mman.h>

static uintptr_t dynamic_value(struct link_map *map, int64_t tag) {
    for (Elf64_Dyn *entry = (Elf64_Dyn *)map->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag) return entry->d_un.d_val;
    return 0;
}

/* Only some loaders add the library's base to these. */
static void *dynamic_table(struct link_map *map, int64_t tag) {
    uintptr_t value = dynamic_value(map, tag);
    return (void *)(value && value < map->l_addr ? value + map->l_addr : value);
}

static int redirect_in(struct link_map *map, int64_t table, int64_t size, const char *name, void *replacement) {
    Elf64_Rela *entries = dynamic_table(map, table);
    Elf64_Sym *symbols = dynamic_table(map, DT_SYMTAB);
    const char *names = dynamic_table(map, DT_STRTAB);
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    int count = 0;
    for (size_t n = 0; entries && n < dynamic_value(map, size) / sizeof *entries; n++) {
        if (strcmp(names + symbols[ELF64_R_SYM(entries[n].r_info)].st_name, name)) continue;
        uintptr_t slot = map->l_addr + entries[n].r_offset;
        if (mprotect((void *)(slot / page * page), page, PROT_READ | PROT_WRITE)) continue;
        *(void **)slot = replacement;
        count++;
    }
    return count;
}

/* Returns 0 if the library does not import it. */
int redirect_import(struct link_map *library, const char *name, void *replacement) {
    return redirect_in(library, DT_JMPREL, DT_PLTRELSZ, name, replacement) +
           redirect_in(library, DT_RELA, DT_RELASZ, name, replacement);
}
