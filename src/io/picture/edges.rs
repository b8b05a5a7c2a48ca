//! The edge map that FLUX.1 Canny was trained on, which is OpenCV's `Canny(rgb, 50, 200)`.
//!
//! `fast_canny` thins the edges and links them. Its whole pipeline takes a grey picture and so loses edges between
//! colours of like brightness, which is why the gradient is measured here and only its later stages are called.

use fast_canny::hysteresis::track_edges;
use fast_canny::nms::nms_and_threshold_slice;

// OpenCV wants a strength above 50 or 200, whereas the crate accepts an equal one. Strengths are whole numbers.
const WEAK: f32 = 51.0;
const STRONG: f32 = 201.0;

// These are the crate's codes for the direction of a gradient.
const HORIZONTAL: u8 = 0;
const RISING: u8 = 1;
const VERTICAL: u8 = 2;
const FALLING: u8 = 3;

/// Finds the edges of a picture whose `size` is its width and height. `rgb` must hold three bytes a pixel, and so
/// does the result, which is 255 on edges and 0 elsewhere.
pub fn canny(size: [u32; 2], rgb: &[u8]) -> Vec<u8> {
    let [width, height] = size.map(|side| side as usize);
    assert_eq!(rgb.len(), width * height * 3, "the pixels must fill the picture");

    // The crate ignores the outermost pixels, so the picture sits in a blank frame. It is also turned half a turn,
    // because of two equally strong neighbours the crate keeps the later and OpenCV the earlier.
    let (stride, rows) = (width + 2, height + 2);
    let place = |x: usize, y: usize| (height - y) * stride + width - x;
    let pixels = || (0..height).flat_map(|y| (0..width).map(move |x| (x, y)));

    let mut strengths = vec![0.0; stride * rows];
    let mut directions = vec![HORIZONTAL; stride * rows];
    for (x, y) in pixels() {
        let [dx, dy] = gradient([width, height], rgb, x, y);
        strengths[place(x, y)] = (dx.abs() + dy.abs()) as f32;
        directions[place(x, y)] = direction(dx, dy);
    }

    let mut edges = vec![0; stride * rows];
    for row in 1..=height {
        nms_and_threshold_slice(&strengths, &directions, &mut edges, stride, 1, width + 1, row, WEAK, STRONG);
    }
    // Of two equally strong neighbours on a diagonal, OpenCV keeps neither.
    for at in pixels().map(|(x, y)| place(x, y)) {
        let neighbour = match directions[at] {
            RISING => at - stride + 1,
            FALLING => at - stride - 1,
            _ => continue,
        };
        if strengths[at] == strengths[neighbour] {
            edges[at] = 0;
        }
    }
    track_edges(&mut edges, stride, rows, &Default::default());

    pixels().flat_map(|(x, y)| [edges[place(x, y)]; 3]).collect()
}

/// The 3×3 Sobel gradient of the channel that changes most, or of the first such channel. The border is repeated.
fn gradient([width, height]: [usize; 2], rgb: &[u8], x: usize, y: usize) -> [i32; 2] {
    let around = |at: usize, side: usize| [at.saturating_sub(1), at, (at + 1).min(side - 1)];
    let ([left, _, right], [up, _, down]) = (around(x, width), around(y, height));
    let mut steepest = [0_i32; 2];
    for channel in 0..3 {
        let at = |x: usize, y: usize| i32::from(rgb[(y * width + x) * 3 + channel]);
        let column = |x| at(x, up) + 2 * at(x, y) + at(x, down);
        let row = |y| at(left, y) + 2 * at(x, y) + at(right, y);
        let [dx, dy] = [column(right) - column(left), row(down) - row(up)];
        if dx.abs() + dy.abs() > steepest[0].abs() + steepest[1].abs() {
            steepest = [dx, dy];
        }
    }
    steepest
}

/// Rounds a gradient's direction to the nearest multiple of 45°.
fn direction(dx: i32, dy: i32) -> u8 {
    // The tangent of 22.5° is √2 − 1, so squaring compares a slope with it in whole numbers.
    let sum = (dx.abs() + dy.abs()).pow(2);
    if sum < 2 * dx * dx {
        HORIZONTAL
    } else if sum < 2 * dy * dy {
        VERTICAL
    } else if dx * dy < 0 {
        RISING
    } else {
        FALLING
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paint([width, height]: [u32; 2], colour: impl Fn(u32, u32) -> [u8; 3]) -> Vec<u8> {
        (0..width * height).flat_map(|at| colour(at % width, at / width)).collect()
    }

    #[test]
    fn a_step_between_equally_bright_colours_is_one_line_from_border_to_border() {
        // OpenCV draws the line on the last pixel before the step.
        let colour = |at| if at < 3 { [255, 0, 0] } else { [0, 130, 0] };
        let line = |at| [if at == 2 { 255 } else { 0 }; 3];
        let size = [7, 5];
        assert_eq!(canny(size, &paint(size, |x, _| colour(x))), paint(size, |x, _| line(x)));
        assert_eq!(canny(size, &paint(size, |_, y| colour(y))), paint(size, |_, y| line(y)));
    }

    #[test]
    fn a_step_is_an_edge_only_when_its_gradient_exceeds_200() {
        // The Sobel gradient of a step is four times its height.
        assert_eq!(canny([2, 1], &[0, 0, 0, 0, 0, 50]), [0; 6]);
        assert_eq!(canny([2, 1], &[0, 0, 0, 0, 0, 51]), [255, 255, 255, 0, 0, 0]);
    }

    #[test]
    fn a_busy_picture_has_the_edges_that_opencv_finds() {
        // These rows are from `cv2.Canny(picture, 50, 200)`, with the leftmost pixel in the highest bit.
        let rows: [u16; 8] = [0x1649, 0x269a, 0x4c30, 0x9860, 0x30c3, 0x6186, 0xcb04, 0x1250];
        let size = [16, 8];
        let picture = paint(size, |x, y| [x * x + y * y * 3, x * y * 2, (x + y) * 40].map(|v| (v % 256) as u8));
        assert_eq!(canny(size, &picture), paint(size, |x, y| [(rows[y as usize] >> (15 - x) & 1) as u8 * 255; 3]));
    }

    #[test]
    fn a_flat_picture_has_no_edges_however_small_it_is() {
        for size in [[0, 0], [0, 3], [1, 1], [1, 4], [4, 1], [3, 3]] {
            assert_eq!(canny(size, &paint(size, |_, _| [255; 3])), paint(size, |_, _| [0; 3]));
        }
    }
}
