//! What the name of a file of weights tells.

const EXTENSIONS: [&str; 3] = ["safetensors", "sft", "gguf"];

pub fn has_weights_extension(name: &str) -> bool {
    weights_stem(name) != name
}

/// Returns a name without the extension of a file of weights. Any other name, such as `FLUX.1-dev`, stays whole.
pub fn weights_stem(name: &str) -> &str {
    let is_known = |extension: &str| EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known));
    name.rsplit_once('.').filter(|(_, extension)| is_known(extension)).map_or(name, |(stem, _)| stem)
}

/// Returns whether it has the name that diffusers or transformers give any network.
pub fn is_anonymous(file_name: &str) -> bool {
    ["diffusion_pytorch_model", "model.", "model-0"].iter().any(|start| file_name.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_extension_of_weights_is_cut_off() {
        let names = ["ae.sft", "flux.1-Q8_0.GGUF", "ink.safetensors", "FLUX.1-dev", "gguf"];
        assert_eq!(names.map(weights_stem), ["ae", "flux.1-Q8_0", "ink", "FLUX.1-dev", "gguf"]);
    }
}
