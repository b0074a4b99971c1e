//! The headers that a user's kernel may include under NVRTC, which brings none.

use std::path::PathBuf;

use crate::nvrtc::Nvrtc;

const STANDARD: &str = "#include \"layerdiff/standard.h\"";

/// The name and text of what stands in for the C and C++ libraries.
pub(crate) const STANDARD_HEADERS: [(&str, &str); 21] = [
    ("layerdiff/standard.h", include_str!("standard.h")),
    ("assert.h", ""),
    ("cassert", ""),
    ("cfloat", STANDARD),
    ("climits", STANDARD),
    ("cmath", STANDARD),
    ("cstddef", STANDARD),
    ("cstdint", STANDARD),
    ("cstdio", ""),
    ("cstdlib", ""),
    ("cstring", ""),
    ("float.h", STANDARD),
    ("limits", "#include <cuda/std/limits>\nnamespace std { using namespace ::cuda::std; }"),
    ("limits.h", STANDARD),
    ("math.h", STANDARD),
    ("stddef.h", STANDARD),
    ("stdint.h", STANDARD),
    ("stdio.h", ""),
    ("stdlib.h", ""),
    ("string.h", ""),
    ("type_traits", "#include <cuda/std/type_traits>\nnamespace std { using namespace ::cuda::std; }"),
];

pub(crate) const INSTALL_HEADERS: &str = "CUDA's own headers were not found: set CUDA_HOME, or install PyPI's \
    nvidia-cuda-runtime and nvidia-cuda-cccl beside NVRTC";

/// The folders with CUDA's own headers, or none if they are not installed.
pub(crate) fn toolkit_folders(nvrtc: Nvrtc) -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    // PyPI's packages share one folder in CUDA 13, and have one each in CUDA 12.
    let beside = nvrtc.folder().into_iter().flat_map(|lib| [lib.join(".."), lib.join("../../cuda_runtime")]);
    let mut roots = named.chain(beside).chain(["/usr/local/cuda".into()]);
    let Some(root) = roots.find(|root| root.join("include/cuda_fp16.h").exists()) else { return Vec::new() };
    let folders = ["include", "include/cccl", "../cuda_cccl/include"].map(|folder| root.join(folder));
    folders.into_iter().filter(|folder| folder.exists()).collect()
}
