//! What libc knows of the program that we are loaded into.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;

unsafe extern "C" {
    static mut environ: *const *const c_char;
    static program_invocation_short_name: *const c_char;
}

/// A program's preinit functions run before libc has set it up.
pub fn has_environment() -> bool {
    // SAFETY: this only reads the pointer.
    !unsafe { environ }.is_null()
}

/// Whether it is setuid, or has gained privileges at exec in another way.
pub fn is_privileged() -> bool {
    // SAFETY: getauxval has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}

/// The last part of `argv[0]`.
pub fn invocation_name() -> &'static OsStr {
    // SAFETY: glibc points this at an empty string, and then into argv[0], which is never freed.
    OsStr::from_bytes(unsafe { CStr::from_ptr(program_invocation_short_name) }.to_bytes())
}

/// The last part of the name that exec was given. Servers overwrite `argv[0]` and rename their
/// threads, but leave this alone.
pub fn exec_name() -> &'static [u8] {
    // SAFETY: getauxval only reads what the kernel passed at exec.
    let path = unsafe { libc::getauxval(libc::AT_EXECFN) } as *const c_char;
    if path.is_null() {
        return &[];
    }
    // SAFETY: AT_EXECFN is a C string at the top of the first stack, which is never freed.
    let path = unsafe { CStr::from_ptr(path) }.to_bytes();
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// Matches a shell pattern.
pub fn name_matches(pattern: &str, name: &[u8]) -> bool {
    let (Ok(pattern), Ok(name)) = (CString::new(pattern), CString::new(name)) else {
        return false;
    };
    // SAFETY: both are C strings that outlive the call.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
}
