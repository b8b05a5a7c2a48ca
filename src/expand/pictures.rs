//! A reference as the language model sees it. The sizes and the quality are those that FLUX 3's upsampler was trained on.

use base64::Engine as _;

use crate::io::image::jpeg;
use crate::io::picture::Window;
use crate::{Picture, Result};

const MULTIPLE: u32 = 32;
const QUALITY: u8 = 92;

/// Returns one of `count` references as a `data:` URL. None of its file's metadata goes with it.
pub fn data_url(picture: &Picture, count: usize) -> Result<String> {
    let size @ [width, height] = size_for(picture.size(), count);
    let rgb = picture.decode()?.flattened(None).resampled(Window::whole(picture.size()), size).rgb();
    let file = jpeg(width, height, &rgb, QUALITY, "")?;
    Ok(format!("data:image/jpeg;base64,{}", base64::prelude::BASE64_STANDARD.encode(file)))
}

/// Returns the nearest multiples, or if those are too large, the multiples below the size that has the largest area.
fn size_for(size: [u32; 2], count: usize) -> [u32; 2] {
    let most = match count {
        1 => 1024.0 * 1024.0,
        2 => 724.0 * 724.0,
        _ => 512.0 * 512.0,
    };
    let area = |[width, height]: [u32; 2]| f64::from(width) * f64::from(height);
    let snapped = |shrink: f64, round: fn(f64) -> f64| {
        size.map(|side| (round(f64::from(side) / shrink / f64::from(MULTIPLE)) as u32).max(1) * MULTIPLE)
    };
    let nearest = snapped(1.0, f64::round_ties_even);
    if area(nearest) <= most { nearest } else { snapped((area(size) / most).sqrt(), f64::floor) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_those_of_diffusers() {
        for (size, count, expected) in [
            ([80, 112], 1, [64, 128]),
            ([1030, 1030], 1, [1024, 1024]),
            ([4032, 3024], 1, [1152, 864]),
            ([1024, 1024], 2, [704, 704]),
            ([1080, 1920], 3, [384, 672]),
            ([4000, 500], 10, [1440, 160]),
        ] {
            assert_eq!(size_for(size, count), expected, "{size:?}, one of {count}");
        }
    }
}
