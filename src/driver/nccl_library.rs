//! Finds NVIDIA's NCCL, also in a process where `libgpuferry_nccl.so` has taken its name.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::Library;
use libloading::os::unix::{self, RTLD_LAZY};

use super::loader::describe;

const PATH_VARIABLE: &str = "GPUFERRY_NCCL_LIBRARY";
const NAME: &str = "libnccl.so.2";
/// A function that only `libgpuferry_nccl.so` has.
const OUR_MARK: &[u8] = b"gpuferry_answers_as_nccl";
/// The dynamic loader knows of these only through its cache, which it does not list.
const USUAL_FOLDERS: [&str; 2] = ["/usr/local/lib", "/usr/local/cuda/lib64"];

/// `Dl_serinfo`, before its list of paths.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct SearchInfo {
    bytes: usize,
    count: c_uint,
}

/// `Dl_serpath`.
#[repr(C)]
struct SearchPath {
    name: *const c_char,
    flags: c_uint,
}

fn path_of(name: &CStr) -> PathBuf {
    OsStr::from_bytes(name.to_bytes()).into()
}

fn loaded_libraries() -> Vec<PathBuf> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader gives a terminated name, and `all` is the vector below.
        unsafe { (*all.cast::<Vec<PathBuf>>()).push(path_of(CStr::from_ptr((*info).dlpi_name))) };
        0
    }
    let mut all = Vec::<PathBuf>::new();
    // SAFETY: the callback is over when the call returns.
    unsafe { libc::dl_iterate_phdr(Some(note), (&raw mut all).cast()) };
    all
}

/// Where the dynamic loader looks for the libraries that a loaded one needs, or with `None` that the program does.
fn search_path_of(library: Option<&Path>) -> Vec<PathBuf> {
    // SAFETY: it loads nothing, and so runs no initialiser.
    let Ok(opened) = (unsafe { unix::Library::open(library, RTLD_LAZY | libc::RTLD_NOLOAD) })
    else {
        return Vec::new();
    };
    let (handle, mut info) = (opened.into_raw(), SearchInfo::default());
    // SAFETY: as dlinfo(3) has it: the first call gives the size and the count, and the second fills a buffer of that
    // size which begins with those two. The names lie in the buffer.
    unsafe {
        let _opened = unix::Library::from_raw(handle);
        if libc::dlinfo(handle, libc::RTLD_DI_SERINFOSIZE, (&raw mut info).cast()) != 0 {
            return Vec::new();
        }
        let mut buffer = vec![info; 1 + info.bytes.div_ceil(size_of::<SearchInfo>())];
        if libc::dlinfo(handle, libc::RTLD_DI_SERINFO, buffer.as_mut_ptr().cast()) != 0 {
            return Vec::new();
        }
        let first = buffer.as_ptr().add(1).cast::<SearchPath>();
        let paths = std::slice::from_raw_parts(first, info.count as usize);
        Vec::from_iter(paths.iter().map(|path| path_of(CStr::from_ptr(path.name))))
    }
}

/// The files that the name could have meant. First come those in a library's own search path, which is how PyTorch finds pip's NCCL.
fn other_files() -> impl Iterator<Item = PathBuf> {
    let common = search_path_of(None);
    let all = loaded_libraries().into_iter();
    let mut folders = Vec::from_iter(all.flat_map(|library| search_path_of(Some(&library))));
    folders.retain(|folder| !common.contains(folder));
    folders.extend(common.into_iter().chain(USUAL_FOLDERS.map(PathBuf::from)));
    let files = folders.into_iter().map(|folder| folder.join(NAME));
    files.filter(|file| file.exists())
}

/// `None` if the file is `libgpuferry_nccl.so`.
fn open_unless_ours(file: &Path) -> Result<Option<Library>, libloading::Error> {
    // SAFETY: the mark is only looked for, and NCCL's initialisers ask nothing of the caller.
    unsafe {
        let is_ours = |library: &unix::Library| library.get::<*const ()>(OUR_MARK).is_ok();
        // NCCL calls some of its own functions by name, and would otherwise reach ours.
        let binding = match is_ours(&unix::Library::this()) {
            true => libc::RTLD_DEEPBIND,
            false => 0,
        };
        let library = unix::Library::open(Some(file), RTLD_LAZY | binding)?;
        Ok((!is_ours(&library)).then(|| library.into()))
    }
}

/// The error says why NCCL cannot be used.
pub(crate) fn open() -> Result<Library, String> {
    let named = std::env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty());
    let first = Path::new(named.as_deref().unwrap_or(NAME.as_ref()));
    let mut opened = open_unless_ours(first).transpose();
    if opened.is_none() && named.is_none() {
        opened = other_files().find_map(|file| open_unless_ours(&file).transpose());
    }
    let cause = match opened {
        Some(Ok(library)) => return Ok(library),
        Some(Err(error)) => describe(&error),
        None => format!("{} is gpuferry's own library", first.display()),
    };
    Err(format!(
        "NCCL is missing ({cause}); install it, or set {PATH_VARIABLE} to its path"
    ))
}
