//! What ggml rounds in a node, which follows from the types of its operands and from the backend that ran it.

use layerdiff_core::GgmlType;

/// The backends that differ in what they round.
#[derive(Clone, Copy, PartialEq)]
enum GgmlBackend {
    Cpu,
    Metal,
    /// CUDA, and the others. They are taken to round as coarsely as it does.
    OtherGpu,
}

/// The roundings of `op` that are due to one operand, which has this `name` and the type `kind`.
///
/// `backend` is ggml's name for it. An index that names none comes from a CPU.
pub(super) fn of(backend: Option<&str>, op: &str, name: &str, kind: &str) -> Vec<&'static str> {
    let backend = match backend {
        None | Some("CPU") => GgmlBackend::Cpu,
        Some("Metal" | "MTL") => GgmlBackend::Metal,
        Some(_) => GgmlBackend::OtherGpu,
    };
    let Some(kind) = GgmlType::from_name(kind) else { return Vec::new() };
    match (op, backend) {
        _ if name.starts_with("cache_") => cache(backend, op, name.starts_with("cache_v"), kind.name),
        // The CPU looks GELU up in a table of f16.
        ("GELU" | "GEGLU", GgmlBackend::Cpu) => vec!["f16-activations"],
        // The GPUs' kernels are compiled with fast-math.
        ("ROPE", GgmlBackend::Metal | GgmlBackend::OtherGpu) => vec!["approximate-sin-cos"],
        ("MUL_MAT" | "MUL_MAT_ID", _) => {
            matmul(backend, kind.name, kind.block_values > 1, name.ends_with(".weight"))
        }
        _ => Vec::new(),
    }
}

fn matmul(backend: GgmlBackend, kind: &str, is_quantized: bool, is_weight: bool) -> Vec<&'static str> {
    match (backend, kind) {
        (_, "BF16") => vec!["bf16-activations"],
        (GgmlBackend::Cpu | GgmlBackend::Metal, "F16") => vec!["f16-activations"],
        (GgmlBackend::OtherGpu, "F16") => vec!["f16-activations", "f16-accumulation"],
        (GgmlBackend::Cpu, _) if is_quantized => vec!["int8-activations"],
        // Cards without integer kernels for a type or a width dequantize to f16.
        (GgmlBackend::OtherGpu, _) if is_quantized => vec!["int8-activations", "f16-accumulation"],
        // Metal stages both operands as half, and has no 8-bit activations.
        (GgmlBackend::Metal, _) if is_weight => vec!["f16-activations"],
        (GgmlBackend::OtherGpu, "F32") if is_weight => vec!["tf32"],
        _ => Vec::new(),
    }
}

fn cache(backend: GgmlBackend, op: &str, holds_values: bool, kind: &str) -> Vec<&'static str> {
    let stored = match kind {
        "F32" => None,
        "F16" => Some("f16-cache"),
        "BF16" => Some("bf16-cache"),
        "Q8_0" => Some("int8-cache"),
        _ => Some("int4-cache"),
    };
    let is_flash = op == "FLASH_ATTN_EXT";
    // A GPU attends in f16 or TF32, whatever the cache holds.
    let attends_in_f16 = (is_flash || op == "MUL_MAT") && (kind == "F16" || backend != GgmlBackend::Cpu);
    let sums_in_f16 =
        attends_in_f16 && holds_values && (is_flash || backend == GgmlBackend::OtherGpu && kind == "F16");
    let computed = [(attends_in_f16, "f16-attention"), (sums_in_f16, "f16-attention-sums")];
    stored.into_iter().chain(computed.into_iter().filter_map(|(does, name)| does.then_some(name))).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_backend_has_its_own_roundings() {
        let (weight, values) = ("blk.0.ffn_up.weight", "cache_v_l0 (view)");
        for (backend, op, name, kind, expected) in [
            (None, "MUL_MAT", weight, "q4_0", "int8-activations"),
            (Some("CPU"), "MUL_MAT", weight, "f32", ""),
            (Some("MTL"), "MUL_MAT", weight, "q4_0", "f16-activations"),
            (Some("MTL"), "MUL_MAT", weight, "f32", "f16-activations"),
            (Some("CUDA"), "MUL_MAT", weight, "f16", "f16-activations f16-accumulation"),
            (Some("CUDA"), "MUL_MAT", "ffn_norm-0", "f32", ""),
            (Some("CUDA"), "GELU", "ffn_gate-0", "f32", ""),
            (Some("CUDA"), "ROPE", "Qcur-0", "f32", "approximate-sin-cos"),
            (Some("CPU"), "MUL_MAT", values, "f16", "f16-cache f16-attention"),
            (Some("CUDA"), "MUL_MAT", values, "f16", "f16-cache f16-attention f16-attention-sums"),
            (Some("CPU"), "FLASH_ATTN_EXT", values, "f32", ""),
            (Some("CUDA"), "FLASH_ATTN_EXT", values, "f32", "f16-attention f16-attention-sums"),
        ] {
            assert_eq!(
                super::of(backend, op, name, kind).join(" "),
                expected,
                "{backend:?} {op} {name} {kind}"
            );
        }
    }
}
