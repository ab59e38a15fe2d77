use serde::{Deserialize, Serialize};

use crate::base::{Error, random_id};

/// A reference to an image that a session has [stored](crate::Session::store_image) as a file.
///
/// A tool shows images to the model by listing them in its result, as `{"images": [image]}`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    #[serde(rename = "image")]
    id: String,
    media_type: String,
    bytes: usize,
}

impl Image {
    /// The size of the largest image. In base64 it is 5 MB, which every provider takes.
    pub const MAX_BYTES: usize = 3_750_000;

    /// The media type of `data`, if it is a PNG, JPEG, GIF or WebP image.
    pub fn media_type_of(data: &[u8]) -> Option<&'static str> {
        match data {
            [0x89, b'P', b'N', b'G', b'\r', b'\n', 0x1a, b'\n', ..] => Some("image/png"),
            [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
            [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
            _ => None,
        }
    }

    /// Its name within its session.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Such as `image/png`.
    pub fn media_type(&self) -> &str {
        &self.media_type
    }

    /// The size of the image's file in bytes.
    pub fn byte_len(&self) -> usize {
        self.bytes
    }

    pub(crate) fn describing(data: &[u8]) -> Result<Self, Error> {
        let media_type = Self::media_type_of(data)
            .ok_or_else(|| Error::invalid("an image must be a PNG, JPEG, GIF or WebP file"))?;
        Ok(Self { id: random_id("image"), media_type: media_type.to_owned(), bytes: data.len() })
    }
}
