/* Gathers the code that every preloaded program runs. Linux maps the 64 KiB around each page that
   is used, so scattered code makes most of the library resident. The patterns match mangled names,
   and one that no longer does costs only memory, which `accel bench start-up` shows. */
SECTIONS {
    .text.start_up : {
        *crtbegin*.o(.text) *libc_nonshared.a:*(.text)
        *(.text.hooks .text.*9sockaccel7process* .text.*9sockaccel4hook* .text.*12in_own_frame*)
        *(.text.*6config* .text.*3sys7program* .text.*4call7process* .text.*4call4fork* .text.*4call6duties*
          .text.*2fd4pool* .text.*13drain_on_exit* .text.*15adopt_inherited* .text.*12KernelSocket6status*)
        *(.text.*8withdraw* .text.*8reporter* .text.*allocator* .text.*8dlmalloc* .text.*LevelFilter*)
        *(.text.*3std3env* .text.*3sys3env* .text.*3sys4args* .text.*8Timespec* .text.*8set_hook*)
        *(.text.*4sync4once* .text.*4sync9once_lock* .text.*6FnOnce9call_once* .text.*7raw_vec*)
        *(.text.*4core3str* .text.*15from_utf8_lossy* .text.*15filter_try_fold*)
        *(.text.*25insertion_sort_shift_left* .text.*17__register_atfork*)
        *(.text.*10side_stack7provide* .text.*3sys3elf* .text.*4door5named* .text.*10neighbours*)
        *(.text.*14catching_frame* .text.*5panic3run*)
    }
} INSERT BEFORE .text;
