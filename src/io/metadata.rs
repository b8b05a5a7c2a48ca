//! Reads the text that a PNG, a JPEG or a WebP holds beside its pixels.

use std::collections::BTreeMap;
use std::io::Cursor;

use img_parts::jpeg::{Jpeg, markers};

use super::Picture;

/// This is several times the longest prompts, even if each of their bytes is escaped.
const MAX_TEXT_BYTES: usize = 4 << 20;
/// It bounds the depth of the parser's recursion too.
const MAX_XMP_NODES: u32 = 4096;

type Fault = Box<dyn std::error::Error>;

#[derive(Default)]
pub struct Metadata {
    /// A PNG's text chunks, or the properties in a WebP's XMP, by the keys that were asked for.
    pub texts: BTreeMap<&'static str, String>,
    /// A JPEG's comment segments, in order.
    pub comments: Vec<Vec<u8>>,
    /// The bytes of EXIF's UserComment.
    pub user_comment: Vec<u8>,
}

impl Metadata {
    /// Reads a picture's metadata. Other formats are taken to have none.
    pub fn read(picture: &Picture, keys: &[&'static str]) -> Result<Self, Fault> {
        let (bytes, mut found) = (picture.bytes(), Self::default());
        match image::guess_format(bytes)? {
            image::ImageFormat::Png => found.texts = png_texts(bytes, keys)?,
            image::ImageFormat::WebP => found.texts = xmp_properties(bytes, keys)?,
            image::ImageFormat::Jpeg => {
                let jpeg = Jpeg::from_bytes(bytes.to_vec().into())?;
                found.comments = jpeg.segments_by_marker(markers::COM).map(|it| it.contents().to_vec()).collect();
            }
            _ => return Ok(found),
        }
        let exif = exif::Reader::new().read_from_container(&mut Cursor::new(bytes)).ok();
        let comment = exif.as_ref().and_then(|exif| exif.get_field(exif::Tag::UserComment, exif::In::PRIMARY));
        if let Some(exif::Value::Undefined(comment, _)) = comment.map(|field| &field.value) {
            found.user_comment = comment.clone();
        }
        Ok(found)
    }
}

/// Optimisers compress text chunks, and editors move them behind the pixels.
fn png_texts(bytes: &[u8], keys: &[&'static str]) -> Result<BTreeMap<&'static str, String>, Fault> {
    let mut options = png::DecodeOptions::default();
    options.set_skip_ancillary_crc_failures(false);
    let mut reader = png::Decoder::new_with_options(Cursor::new(bytes), options).read_info()?;
    reader.finish()?;
    let (info, mut texts) = (reader.info(), BTreeMap::new());
    for &key in keys {
        if let Some(chunk) = info.uncompressed_latin1_text.iter().find(|chunk| chunk.keyword == key) {
            texts.insert(key, chunk.text.clone());
        } else if let Some(mut chunk) = info.compressed_latin1_text.iter().find(|chunk| chunk.keyword == key).cloned() {
            chunk.decompress_text_with_limit(MAX_TEXT_BYTES)?;
            texts.insert(key, chunk.get_text()?);
        } else if let Some(mut chunk) = info.utf8_text.iter().find(|chunk| chunk.keyword == key).cloned() {
            chunk.decompress_text_with_limit(MAX_TEXT_BYTES)?;
            texts.insert(key, chunk.get_text()?);
        }
    }
    Ok(texts)
}

fn xmp_properties(bytes: &[u8], keys: &[&'static str]) -> Result<BTreeMap<&'static str, String>, Fault> {
    let mut decoder = image_webp::WebPDecoder::new(Cursor::new(bytes))?;
    decoder.set_memory_limit(MAX_TEXT_BYTES);
    let Some(xmp) = decoder.xmp_metadata()? else { return Ok(BTreeMap::new()) };
    let options = roxmltree::ParsingOptions { nodes_limit: MAX_XMP_NODES, ..Default::default() };
    let document = roxmltree::Document::parse_with_options(str::from_utf8(&xmp)?.trim_end_matches('\0'), options)?;
    // XMP may hold a property as an element or as an attribute.
    let property = |key: &'static str| {
        let (prefix, name) = key.split_once(':')?;
        let text = document.descendants().find_map(|node| {
            let name = (node.lookup_namespace_uri(Some(prefix))?, name);
            if node.has_tag_name(name) { node.text() } else { node.attribute(name) }
        });
        Some((key, text?.to_owned()))
    };
    Ok(keys.iter().copied().filter_map(property).collect())
}
