//! Every hook. [`crate::hook::hooks`] explains the notation.
//!
//! # Safety
//! A hook asks of its caller what libc's function of that name does.

#![allow(
    unused_variables,
    reason = "a handler names only the arguments that it needs"
)]

use std::ffi::{c_char, c_int, c_long, c_uint, c_ulong, c_void};
use std::ptr::null;

use libc::{
    FD_SETSIZE, FILE, aiocb, epoll_event, fd_set, iovec, mmsghdr, msghdr, nfds_t, off_t, pid_t,
    pollfd, sighandler_t, sigset_t, sockaddr, socklen_t, timespec, timeval, uid_t,
};
use sockaccel_core::call;
use sockaccel_core::fd::Direction;
use sockaccel_core::fd::table::is_known;
use sockaccel_core::sys::private_fd::any_ever;
use sockaccel_core::sys::signal::SignalSet;
use sockaccel_core::sys::submission_queue::Parameters;

use crate::abi::{Word, one};
use crate::hook::hooks;
use crate::io_uring::Ring;
use crate::vma::dummy::is_dummy;
use crate::waits::SizedMask;
use crate::{
    descriptors, fast_path, guest, io_uring, neighbours, process, signals, sockets, transfers,
    waits,
};

type Strings = *const *const c_char;

hooks! {
    functions {
        [socket](family: c_int, kind: c_int, protocol: c_int) -> c_int, also SYS_socket
            => |real| sockets::socket(family, kind, protocol, real);
        [bind](fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int, also SYS_bind
            => |real| sockets::bind(fd, real);
        [listen](fd: c_int, backlog: c_int) -> c_int, also SYS_listen
            => |real| sockets::listen(fd, real);
        [connect, __connect](fd: c_int, address: *const sockaddr, len: socklen_t) -> c_int, also SYS_connect
            => |real| sockets::connect(fd, address, len, real);
        [accept](fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int, also SYS_accept
            => |real| sockets::accept(fd, real);
        [accept4](fd: c_int, address: *mut sockaddr, len: *mut socklen_t, flags: c_int) -> c_int,
            also SYS_accept4 => |real| sockets::accept(fd, real);
        [shutdown](fd: c_int, how: c_int) -> c_int, also SYS_shutdown
            => |real| sockets::shutdown(fd, how, real);
        [setsockopt](fd: c_int, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int,
            also SYS_setsockopt => |real| sockets::set_option(fd, (level, name), value, len, real);
        [getsockopt](fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int,
            also SYS_getsockopt => |real| sockets::get_option(fd, (level, name), (value, len), real);
        [getsockname](fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int,
            also SYS_getsockname => |real| sockets::get_address(fd, 0, (address, len), real);
        [getpeername](fd: c_int, address: *mut sockaddr, len: *mut socklen_t) -> c_int,
            also SYS_getpeername => |real| sockets::get_address(fd, 1, (address, len), real);
        [ioctl](fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int, also SYS_ioctl, if is_known(fd)
            => |real| sockets::ioctl(fd, request, argument, real);

        [fcntl, fcntl64, __fcntl](fd: c_int, command: c_int, argument: c_long) -> c_int, also SYS_fcntl
            => |real| descriptors::fcntl(fd, command, argument, real);
        [dup](fd: c_int) -> c_int, also SYS_dup => |real| descriptors::duplicate(fd, || descriptors::open(real));
        [dup2, __dup2](fd: c_int, copy: c_int) -> c_int, also SYS_dup2
            => |real| descriptors::duplicate_onto(fd, copy, 0, real);
        [dup3](fd: c_int, copy: c_int, flags: c_int) -> c_int, also SYS_dup3
            => |real| descriptors::duplicate_onto(fd, copy, flags, real);
        [close, __close](fd: c_int) -> c_int, also SYS_close, if descriptors::may_be_ours(fd)
            => |real| descriptors::close(fd, real);
        [close_range](first: c_uint, last: c_uint, flags: c_int) -> c_int, also SYS_close_range
            => |real| descriptors::close_range(first, last, flags, real);
        [closefrom](first: c_int) -> () => |real| descriptors::close_from(first, real);
        [open, open64, __open, __open64](path: *const c_char, flags: c_int, mode: c_uint) -> c_int,
            also SYS_open, if any_ever() => |real| descriptors::open(real);
        [openat, openat64](at: c_int, path: *const c_char, flags: c_int, mode: c_uint) -> c_int,
            also SYS_openat, if any_ever() => |real| descriptors::open(real);
        [__open_2, __open64_2, __openat_2, __openat64_2, creat, creat64, shm_open, memfd_create, eventfd,
            timerfd_create, inotify_init, inotify_init1, posix_openpt](a: c_long, b: c_long, c: c_long) -> c_int,
            if any_ever() => |real| descriptors::open(real);
        [mkstemp, mkstemp64, mkostemp, mkostemp64](name: *mut c_char, flags: c_int) -> c_int,
            if any_ever() => |real| descriptors::open_temporary(name, 0, real);
        [mkstemps, mkstemps64, mkostemps, mkostemps64](name: *mut c_char, suffix: c_int, flags: c_int) -> c_int,
            if any_ever() => |real| descriptors::open_temporary(name, suffix, real);
        [signalfd](fd: c_int, mask: *const sigset_t, flags: c_int) -> c_int, if any_ever() && fd == -1
            => |real| descriptors::open(real);
        [pipe](ends: *mut [c_int; 2]) -> c_int, also SYS_pipe, if any_ever()
            => |real| descriptors::open_pair(ends, real);
        [pipe2](ends: *mut [c_int; 2], flags: c_int) -> c_int, also SYS_pipe2, if any_ever()
            => |real| descriptors::open_pair(ends, real);
        [socketpair](family: c_int, kind: c_int, protocol: c_int, ends: *mut [c_int; 2]) -> c_int,
            also SYS_socketpair, if any_ever() => |real| descriptors::open_pair(ends, real);
        [fopen, fopen64, tmpfile, tmpfile64](a: c_long, b: c_long) -> *mut FILE, if any_ever()
            => |real| descriptors::open_stream(real);
        [fdopen](fd: c_int, mode: *const c_char) -> *mut FILE
            => |real| descriptors::use_through_stdio(fd, "fdopen", real);
        [fclose](stream: *mut FILE) -> c_int => |real| descriptors::close_stream(stream, real);
        [vdprintf](fd: c_int, format: *const c_char, list: *mut c_void) -> c_int
            => |real| descriptors::use_through_stdio(fd, "dprintf", real);
        [__vdprintf_chk](fd: c_int, flag: c_int, format: *const c_char, list: *mut c_void) -> c_int
            => |real| descriptors::use_through_stdio(fd, "dprintf", real);

        [read, __read](fd: c_int, buffer: *mut c_void, len: usize) -> isize, also SYS_read, if is_known(fd),
            try fd: fast_path::receive(fd, buffer, len, 0),
            pass fd: Receive(0)
            => |real| transfers::as_file(Direction::Receive, fd, &one(buffer, len), 1, 0, real);
        [__read_chk](fd: c_int, buffer: *mut c_void, len: usize, size: usize) -> isize, if is_known(fd),
            try fd: (len <= size).then(|| fast_path::receive(fd, buffer, len, 0)).flatten(),
            pass fd: Receive(0)
            => |real| if len > size { real() } else { transfers::as_file(Direction::Receive, fd, &one(buffer, len), 1, 0, real) };
        [readv](fd: c_int, list: *const iovec, count: c_int) -> isize, also SYS_readv, if is_known(fd),
            try fd: fast_path::receive_list(fd, list, count),
            pass fd: Receive(0)
            => |real| transfers::as_file(Direction::Receive, fd, list, count, 0, real);
        [preadv2, preadv64v2](fd: c_int, list: *const iovec, count: c_int, at: off_t, flags: c_int) -> isize, if is_known(fd)
            => |real| if at == -1 { transfers::as_file(Direction::Receive, fd, list, count, flags, real) } else { real() };
        [recv](fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize, if is_known(fd),
            try fd: fast_path::receive(fd, buffer, len, flags),
            pass fd: Receive(flags)
            => |real| transfers::receive(fd, one(buffer, len), flags, None, real);
        [__recv_chk](fd: c_int, buffer: *mut c_void, len: usize, size: usize, flags: c_int) -> isize, if is_known(fd),
            try fd: (len <= size).then(|| fast_path::receive(fd, buffer, len, flags)).flatten(),
            pass fd: Receive(flags)
            => |real| if len > size { real() } else { transfers::receive(fd, one(buffer, len), flags, None, real) };
        [recvfrom](fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, from: *mut sockaddr,
            from_len: *mut socklen_t) -> isize, also SYS_recvfrom, if is_known(fd),
            try fd: fast_path::receive_from(fd, buffer, len, flags, (from, from_len)),
            pass fd: Receive(flags)
            => |real| transfers::receive(fd, one(buffer, len), flags, Some((from, from_len)), real);
        [__recvfrom_chk](fd: c_int, buffer: *mut c_void, len: usize, size: usize, flags: c_int,
            from: *mut sockaddr, from_len: *mut socklen_t) -> isize, if is_known(fd),
            try fd: (len <= size).then(|| fast_path::receive_from(fd, buffer, len, flags, (from, from_len))).flatten(),
            pass fd: Receive(flags)
            => |real| if len > size { real() } else { transfers::receive(fd, one(buffer, len), flags, Some((from, from_len)), real) };
        [recvmsg](fd: c_int, message: *mut msghdr, flags: c_int) -> isize, also SYS_recvmsg,
            try fd: fast_path::receive_message(fd, message, flags),
            pass fd: Receive(flags)
            => |real| transfers::receive_message(fd, message, flags, real);
        [recvmmsg](fd: c_int, batch: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int,
            also SYS_recvmmsg => |real| transfers::receive_batch(fd, batch, count, flags, timeout, real);

        [write, __write](fd: c_int, buffer: *mut c_void, len: usize) -> isize, also SYS_write, if is_known(fd),
            try fd: fast_path::send(fd, buffer, len, 0),
            pass fd: Send(0)
            => |real| transfers::write_one(fd, one(buffer, len), real);
        [writev](fd: c_int, list: *const iovec, count: c_int) -> isize, also SYS_writev, if is_known(fd),
            try fd: fast_path::send_list(fd, list, count),
            pass fd: Send(0)
            => |real| transfers::as_file(Direction::Send, fd, list, count, 0, real);
        [pwritev2, pwritev64v2](fd: c_int, list: *const iovec, count: c_int, at: off_t, flags: c_int) -> isize, if is_known(fd)
            => |real| if at == -1 { transfers::as_file(Direction::Send, fd, list, count, flags, real) } else { real() };
        [send, __send](fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize, if is_known(fd) || is_dummy(flags),
            try fd: fast_path::send(fd, buffer, len, flags),
            pass fd: Send(flags)
            => |real| transfers::send(fd, one(buffer, len), flags, (std::ptr::null(), 0), real);
        [sendto](fd: c_int, buffer: *mut c_void, len: usize, flags: c_int, to: *const sockaddr,
            to_len: socklen_t) -> isize, also SYS_sendto, if is_known(fd) || is_dummy(flags),
            try fd: fast_path::send_to(fd, buffer, len, flags, (to, to_len)),
            pass fd: Send(flags)
            => |real| transfers::send(fd, one(buffer, len), flags, (to, to_len), real);
        [sendmsg](fd: c_int, message: *const msghdr, flags: c_int) -> isize, also SYS_sendmsg,
            try fd: fast_path::send_message(fd, message, flags)
            => |real| transfers::send_message(fd, message, flags, real);
        [sendmmsg](fd: c_int, batch: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int, also SYS_sendmmsg
            => |real| transfers::send_batch(fd, batch, count, flags, real);
        [sendfile, sendfile64](to: c_int, from: c_int, offset: *mut off_t, len: usize) -> isize,
            also SYS_sendfile => |real| transfers::send_file(to, from, offset, len, real);
        [splice](from: c_int, from_offset: *mut off_t, to: c_int, to_offset: *mut off_t, len: usize,
            flags: c_uint) -> isize, also SYS_splice => |real| transfers::splice(from, to, "splice", real);
        [aio_read, aio_read64, aio_write, aio_write64](request: *mut aiocb) -> c_int
            => |real| descriptors::use_through_aio(&request, 1, real);
        [lio_listio, lio_listio64](mode: c_int, requests: *const *mut aiocb, count: c_int,
            notice: *mut c_void) -> c_int => |real| descriptors::use_through_aio(requests, count, real);

        [poll, __poll](entries: *mut pollfd, count: nfds_t, milliseconds: c_int) -> c_int, also SYS_poll
            => |real| waits::poll(entries, count, waits::in_milliseconds(milliseconds, null()), real);
        [__poll_chk](entries: *mut pollfd, count: nfds_t, milliseconds: c_int, size: usize) -> c_int
            => |real| waits::poll(entries, count, waits::in_milliseconds(milliseconds, null()).filter(|_| waits::fits(count, size)), real);
        [ppoll](entries: *mut pollfd, count: nfds_t, limit: *const timespec, mask: *const sigset_t) -> c_int
            => |real| waits::poll(entries, count, waits::in_timespec(limit, mask), real);
        [__ppoll_chk](entries: *mut pollfd, count: nfds_t, limit: *const timespec, mask: *const sigset_t,
            size: usize) -> c_int
            => |real| waits::poll(entries, count, waits::in_timespec(limit, mask).filter(|_| waits::fits(count, size)), real);
        [select, __select](count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set,
            limit: *mut timeval) -> c_int, also SYS_select
            => |real| match call::select::overstates(count, [read, write, except]) {
                true => select(FD_SETSIZE as c_int, read, write, except, limit),
                false => waits::select(count, [read, write, except], limit, real),
            };
        [pselect](count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set,
            limit: *const timespec, mask: *const sigset_t) -> c_int
            => |real| match call::select::overstates(count, [read, write, except]) {
                true => pselect(FD_SETSIZE as c_int, read, write, except, limit, mask),
                false => waits::pselect(count, [read, write, except], &mut waits::in_timespec(limit, mask), real),
            };
        [epoll_create](size: c_int) -> c_int, also SYS_epoll_create => |real| waits::epoll_create(real);
        [epoll_create1](flags: c_int) -> c_int, also SYS_epoll_create1 => |real| waits::epoll_create(real);
        [epoll_ctl](set: c_int, operation: c_int, fd: c_int, event: *const epoll_event) -> c_int,
            also SYS_epoll_ctl => |real| waits::epoll_control(set, operation, fd, event, real);
        [epoll_wait](set: c_int, events: *mut epoll_event, count: c_int, milliseconds: c_int) -> c_int,
            also SYS_epoll_wait
            => |real| waits::epoll_wait(set, events, count, waits::in_milliseconds(milliseconds, null()), real);
        [epoll_pwait](set: c_int, events: *mut epoll_event, count: c_int, milliseconds: c_int,
            mask: *const sigset_t) -> c_int, also SYS_epoll_pwait
            => |real| waits::epoll_wait(set, events, count, waits::in_milliseconds(milliseconds, mask), real);
        [epoll_pwait2](set: c_int, events: *mut epoll_event, count: c_int, limit: *const timespec,
            mask: *const sigset_t) -> c_int, also SYS_epoll_pwait2
            => |real| waits::epoll_wait(set, events, count, waits::in_timespec(limit, mask), real);

        [fork]() -> pid_t => |real| process::fork(real);
        [forkpty](master: *mut c_int, name: *mut c_char, modes: *const c_void, size: *const c_void) -> pid_t
            => |real| process::fork(real);
        [daemon](keeps_directory: c_int, keeps_descriptors: c_int) -> c_int => |real| process::daemon(real);
        [_Fork]() -> pid_t, also SYS_fork => |real| process::fork_without_handlers(real);
        [clone](run: *mut c_void, stack: *mut c_void, flags: c_int, argument: *mut c_void,
            parent_id: *mut pid_t, storage: *mut c_void, child_id: *mut pid_t) -> c_int
            => |real| process::clone_unseen(flags, real);
        [__register_atfork](prepare: *mut c_void, parent: *mut c_void, child: *mut c_void,
            library: *mut c_void) -> c_int => |real| process::register_fork_handlers(real);
        [execv, execvp](path: *const c_char, arguments: Strings) -> c_int => |real| process::exec(real);
        [execve](path: *const c_char, arguments: Strings, environment: Strings) -> c_int, also SYS_execve
            => |real| process::exec(real);
        [execvpe](path: *const c_char, arguments: Strings, environment: Strings) -> c_int
            => |real| process::exec(real);
        [fexecve](fd: c_int, arguments: Strings, environment: Strings) -> c_int => |real| process::exec(real);
        [execveat](directory: c_int, path: *const c_char, arguments: Strings, environment: Strings,
            flags: c_int) -> c_int, also SYS_execveat => |real| process::exec(real);
        [posix_spawn, posix_spawnp](pid: *mut pid_t, path: *const c_char, actions: *const c_void,
            attributes: *const c_void, arguments: Strings, environment: Strings) -> c_int
            => |real| process::spawn(pid, real);
        [pidfd_spawn](pidfd: *mut c_int, path: *const c_char, actions: *const c_void,
            attributes: *const c_void, arguments: Strings, environment: Strings) -> c_int
            => |real| process::spawn_with_pidfd(pidfd, real, |pid| posix_spawn(pid, path, actions, attributes, arguments, environment));
        [pidfd_spawnp](pidfd: *mut c_int, path: *const c_char, actions: *const c_void,
            attributes: *const c_void, arguments: Strings, environment: Strings) -> c_int
            => |real| process::spawn_with_pidfd(pidfd, real, |pid| posix_spawnp(pid, path, actions, attributes, arguments, environment));
        [posix_spawn_file_actions_adddup2](actions: *mut c_void, fd: c_int, copy: c_int) -> c_int
            => |real| descriptors::pass_to_program(fd, "the dup2 action of a spawn", real);
        [popen](command: *const c_char, mode: *const c_char) -> *mut FILE => |real| process::popen(real);
        [pclose](stream: *mut FILE) -> c_int => |real| process::reap(real);
        [system](command: *const c_char) -> c_int => |real| process::system(real);
        [setuid, seteuid](user: uid_t) -> c_int => |real| process::change_user(&[user], real);
        [setreuid](user: uid_t, effective: uid_t) -> c_int => |real| process::change_user(&[user, effective], real);
        [setresuid](user: uid_t, effective: uid_t, saved: uid_t) -> c_int => |real| process::change_user(&[user, effective], real);
        [chroot](path: *const c_char) -> c_int => |real| process::change_root(real);
        [capset](header: *mut c_void, sets: *const c_void) -> c_int, also SYS_capset
            => |real| guest::confine_thread(|| process::change_credentials(real));
        [prctl](option: c_int, a: c_ulong, b: c_ulong, c: c_ulong, d: c_ulong) -> c_int, also SYS_prctl,
            if guest::concerns_thread(option) => |real| guest::prctl(option, [a, b], real);
        [unshare](flags: c_int) -> c_int, also SYS_unshare => |real| guest::change_namespaces(flags, real);
        [setns](fd: c_int, flags: c_int) -> c_int, also SYS_setns => |real| guest::change_namespaces(flags, real);
        [mlockall](flags: c_int) -> c_int, also SYS_mlockall => |real| guest::lock_memory(real);
        [setrlimit, setrlimit64](resource: c_uint, limit: *const libc::rlimit) -> c_int,
            if any_ever() => |real| guest::set_limit(resource, limit, real);
        [prlimit, prlimit64](process: pid_t, resource: c_uint, limit: *const libc::rlimit, old: *mut libc::rlimit) -> c_int,
            if any_ever() && (process == 0 || process as u32 == std::process::id())
            => |real| guest::set_limit(resource, limit, real);
        [pthread_create](thread: *mut c_void, attributes: *const c_void, run: *mut c_void, argument: *mut c_void) -> c_int,
            if any_ever() => |real| guest::with_task(real);
        [_exit](status: c_int) -> (), also SYS_exit_group => |real| process::exit(real);
        [_Exit, quick_exit](status: c_int) -> () => |real| process::exit(real);
        [sigaction](signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int
            => |real| signals::set_action(&next::sigaction, signal, new, old, real);
        [sigprocmask, pthread_sigmask](how: c_int, new: *const SignalSet, old: *mut SignalSet) -> c_int,
            if signals::blocks_faults(how, new) => |real| signals::set_mask(real);
        [sighold, sigblock, sigsetmask](which: c_int) -> c_int => |real| signals::set_mask(real);
        [signal, bsd_signal, ssignal](signal: c_int, handler: sighandler_t) -> sighandler_t
            => |real| signals::set_handler([&next::sigaction, &next::signal], signal, handler, real);
        [sysv_signal, __sysv_signal](signal: c_int, handler: sighandler_t) -> sighandler_t
            => |real| signals::set_handler([&next::sigaction, &next::sysv_signal], signal, handler, real);
        [sigset](signal: c_int, handler: sighandler_t) -> sighandler_t
            => |real| signals::set_handler([&next::sigaction, &next::sigset], signal, handler, real);
    }

    liburing {
        [io_uring_queue_init](entries: c_uint, ring: *mut Ring, flags: c_uint) -> c_int
            => |real| io_uring_queue_init_params(entries, ring, &mut Parameters { flags, ..std::mem::zeroed() });
        [io_uring_queue_init_params](entries: c_uint, ring: *mut Ring, parameters: *mut Parameters) -> c_int
            => |real| io_uring::set_up_ring(&next::io_uring_queue_init_params, ring, parameters, real);
        [io_uring_queue_exit](ring: *mut Ring) -> ()
            => |real| io_uring::close_ring(&next::io_uring_queue_exit, ring, real);
        [io_uring_submit, io_uring_submit_and_get_events, io_uring_submit_and_wait, io_uring_submit_and_wait_timeout,
            io_uring_submit_and_wait_min_timeout, io_uring_submit_and_wait_reg](ring: *mut Ring, a: c_long, b: c_long,
            c: c_long, d: c_long, e: c_long) -> c_int => |real| io_uring::submit(ring, real);
        [io_uring_register_files](ring: *mut Ring, files: *const c_int, count: c_uint) -> c_int
            => |real| io_uring::register_files(files, count, real);
        [io_uring_register_files_tags](ring: *mut Ring, files: *const c_int, tags: *const u64, count: c_uint) -> c_int
            => |real| io_uring::register_files(files, count, real);
        [io_uring_register_files_update](ring: *mut Ring, at: c_uint, files: *const c_int, count: c_uint) -> c_int
            => |real| io_uring::register_files(files, count, real);
        [io_uring_register_files_update_tag](ring: *mut Ring, at: c_uint, files: *const c_int, tags: *const u64,
            count: c_uint) -> c_int => |real| io_uring::register_files(files, count, real);
        [io_uring_resize_rings](ring: *mut Ring, parameters: *mut Parameters) -> c_int => |real| io_uring::escape(real);
    }

    system_calls {
        SYS_preadv2(fd: c_int, list: *const iovec, count: c_int, at: off_t, high: c_long, flags: c_int) -> isize
            => |real| if at == -1 { transfers::as_file(Direction::Receive, fd, list, count, flags, real) } else { real() };
        SYS_pwritev2(fd: c_int, list: *const iovec, count: c_int, at: off_t, high: c_long, flags: c_int) -> isize
            => |real| if at == -1 { transfers::as_file(Direction::Send, fd, list, count, flags, real) } else { real() };
        SYS_pselect6(count: c_int, read: *mut fd_set, write: *mut fd_set, except: *mut fd_set,
            limit: *mut timespec, mask: *const SizedMask) -> c_int
            => |real| match call::select::overstates(count, [read, write, except]) {
                true => libc::syscall(libc::SYS_pselect6, FD_SETSIZE, read, write, except, limit, mask) as c_int,
                false => waits::raw_pselect(count, [read, write, except], (limit, mask), real),
            };
        SYS_ppoll(entries: *mut pollfd, count: nfds_t, limit: *mut timespec, mask: *const sigset_t, size: usize) -> c_int
            => |real| waits::raw_ppoll(entries, count, (limit, SizedMask(mask, size)), real);
        SYS_rt_sigprocmask() -> c_int => |real| signals::set_mask(real);
        SYS_setuid() -> c_int => |real| guest::confine_thread(|| process::change_credentials(real));
        SYS_setreuid() -> c_int => |real| guest::confine_thread(|| process::change_credentials(real));
        SYS_setresuid() -> c_int => |real| guest::confine_thread(|| process::change_credentials(real));
        SYS_setgid() -> c_int => |real| guest::confine_thread(real);
        SYS_setregid() -> c_int => |real| guest::confine_thread(real);
        SYS_setresgid() -> c_int => |real| guest::confine_thread(real);
        SYS_setgroups() -> c_int => |real| guest::confine_thread(real);
        SYS_landlock_restrict_self() -> c_int => |real| guest::confine_thread(real);
        SYS_seccomp(operation: c_uint, flags: c_uint, program: c_ulong) -> c_int
            => |real| guest::seccomp(operation, flags, program, real);
        SYS_openat2() -> c_int => |real| descriptors::open(real);
        SYS_memfd_create() -> c_int => |real| descriptors::open(real);
        SYS_eventfd2() -> c_int => |real| descriptors::open(real);
        SYS_clone(flags: c_int, stack: usize) -> pid_t => |real| process::clone(flags, stack, real);
        SYS_clone3(flags: *const u64) -> pid_t => |real| process::clone3(flags, real);
        SYS_io_submit(context: c_ulong, count: c_long, requests: *const *const libc::iocb) -> c_long
            => |real| descriptors::use_through_kernel_aio(requests, count, real);
        SYS_io_uring_setup(entries: c_uint, parameters: *const c_void) -> c_int
            => |real| io_uring::set_up(parameters.cast(), real);
        SYS_io_uring_enter(fd: c_int, requests: c_uint, completions: c_uint, flags: c_uint) -> c_int
            => |real| io_uring::enter(fd, requests, flags, real);
        SYS_io_uring_register(fd: c_int, operation: c_uint, argument: *const c_void, count: c_uint) -> c_int
            => |real| io_uring::register(operation, argument, count, real);
    }

    trampolines {
        [dlopen] => |_| { crate::vma::real::look_up(); neighbours::loading(all()) };
        [vfork] => |_| process::before_vfork();
        [execl, execle, execlp] => |_| process::before_exec();
        [dprintf, __dprintf_chk] => |fd| descriptors::use_through_stdio(fd as c_int, "dprintf", || ());
    }
}
