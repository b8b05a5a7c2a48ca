//! Encodes RGB pixels as PNG, JPEG or WebP, with text beside them.

use std::io::Cursor;

use crate::{Error, Result};

pub const JPEG_QUALITY: u8 = 95;
const MAX_WEBP_SIDE: u32 = 16_383;
/// A JPEG segment's length, which counts its own two bytes, has 16 bits.
const MAX_JPEG_SEGMENT: usize = u16::MAX as usize - 2;

fn failure(error: impl std::fmt::Display) -> Error {
    Error::io(format_args!("cannot encode the image: {error}"))
}

/// Encodes a PNG. Each pair becomes a text chunk: tEXt if it is ASCII, and iTXt, which is UTF-8, if not.
pub fn png(width: u32, height: u32, rgb: &[u8], text: &[(&str, String)]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, width, height);
    encoder.set_color(png::ColorType::Rgb);
    // The default level would take longer than a whole render on a fast card, to save a few percent.
    encoder.set_compression(png::Compression::Fast);
    for (key, value) in text {
        let add = if value.is_ascii() { png::Encoder::add_text_chunk } else { png::Encoder::add_itxt_chunk };
        add(&mut encoder, key.to_string(), value.clone()).map_err(failure)?;
    }
    let mut writer = encoder.write_header().map_err(failure)?;
    writer.write_image_data(rgb).and_then(|()| writer.finish()).map_err(failure)?;
    Ok(bytes)
}

/// Encodes a JPEG. `comment` goes in as many comment segments as it needs, to be joined in order.
pub fn jpeg(width: u32, height: u32, rgb: &[u8], quality: u8, comment: &str) -> Result<Vec<u8>> {
    let (width, height) = (width.try_into().map_err(failure)?, height.try_into().map_err(failure)?);
    let mut bytes = Vec::new();
    let encoder = jpeg_encoder::Encoder::new(&mut bytes, quality);
    encoder.encode(rgb, width, height, jpeg_encoder::ColorType::Rgb).map_err(failure)?;
    for part in comment.as_bytes().chunks(MAX_JPEG_SEGMENT).rev() {
        JpegSegment::Comment.prepend_if_it_fits(&mut bytes, part);
    }
    Ok(bytes)
}

pub enum JpegSegment {
    Comment,
    Exif,
}

impl JpegSegment {
    /// Puts a segment before the others of a file from [`jpeg`]. Returns false if `data` is too long for one.
    pub fn prepend_if_it_fits(self, file: &mut Vec<u8>, data: &[u8]) -> bool {
        let (marker, header): (u8, &[u8]) = match self {
            Self::Comment => (0xfe, b""),
            Self::Exif => (0xe1, b"Exif\0\0"),
        };
        let Ok(length) = u16::try_from(2 + header.len() + data.len()) else { return false };
        // The start marker and the JFIF segment must stay in front.
        let after_jfif = 4 + usize::from(u16::from_be_bytes([file[4], file[5]]));
        file.splice(after_jfif..after_jfif, [&[0xff, marker], &length.to_be_bytes(), header, data].concat());
        true
    }
}

pub fn check_webp_size(width: u32, height: u32) -> Result<()> {
    let cause = || format!("the image is {width}x{height}, and WebP holds at most {MAX_WEBP_SIDE} pixels on a side");
    if width.max(height) > MAX_WEBP_SIDE { Err(Error::request(cause()).and("Use PNG")) } else { Ok(()) }
}

/// Encodes a lossless WebP. `exif` and `xmp` are left out if they are empty.
///
/// The crate has a lossy encoder too, but its files are larger and far worse than those of libwebp.
pub fn webp(width: u32, height: u32, rgb: &[u8], exif: Vec<u8>, xmp: Vec<u8>) -> Result<Vec<u8>> {
    check_webp_size(width, height)?;
    let mut bytes = Vec::new();
    let mut encoder = image_webp::WebPEncoder::new(&mut bytes);
    encoder.set_exif_metadata(exif);
    encoder.set_xmp_metadata(xmp);
    encoder.encode(rgb, width, height, image_webp::ColorType::Rgb8).map_err(failure)?;
    Ok(bytes)
}

/// Returns EXIF data with a UserComment. A1111 reads that as big-endian UTF-16, whatever the order of the rest.
pub fn exif(software: &str, comment: &str) -> Result<Vec<u8>> {
    let comment = b"UNICODE\0".iter().copied().chain(comment.encode_utf16().flat_map(u16::to_be_bytes));
    let field = |tag, value| exif::Field { tag, ifd_num: exif::In::PRIMARY, value };
    let fields = [
        field(exif::Tag::Software, exif::Value::Ascii(vec![software.into()])),
        field(exif::Tag::UserComment, exif::Value::Undefined(comment.collect(), 0)),
    ];
    let (mut writer, mut bytes) = (exif::experimental::Writer::new(), Cursor::new(Vec::new()));
    fields.iter().for_each(|field| writer.push_field(field));
    writer.write(&mut bytes, false).map_err(failure)?;
    Ok(bytes.into_inner())
}

/// Returns an XMP packet. Each property is a `prefix:name`, that prefix's namespace, and JSON.
pub fn xmp(properties: &[(&str, &str, String)]) -> Vec<u8> {
    let description = |(key, namespace, json): &(&str, &str, String)| {
        // What XML cannot hold occurs only in JSON's strings, where JSON's own escapes serve.
        let escape = |json: String, c: char| json.replace(c, &format!("\\u{:04x}", u32::from(c)));
        let json = ['<', '>', '&', '\u{fffe}', '\u{ffff}'].into_iter().fold(json.clone(), escape);
        let prefix = key.split(':').next().unwrap_or_default();
        format!(r#"<rdf:Description rdf:about="" xmlns:{prefix}="{namespace}"><{key}>{json}</{key}></rdf:Description>"#)
    };
    let start =
        r#"<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">"#;
    format!("{start}{}</rdf:RDF></x:xmpmeta>", String::from_iter(properties.iter().map(description))).into()
}
