use super::Session;
use crate::base::{Error, ErrorCode};
use crate::data::Image;

impl Session {
    /// Stores a PNG, JPEG, GIF or WebP image, for a [prompt](crate::QueryOptions::image) or a
    /// tool's result. The file is kept as long as the session is.
    ///
    /// It is refused past [`Image::MAX_BYTES`] or the [limits](crate::Limits::image_bytes), and
    /// as [`Unsupported`](ErrorCode::Unsupported) if the session's backend reads no images.
    pub async fn store_image(&self, data: impl Into<Vec<u8>>) -> Result<Image, Error> {
        if self.options().backend.as_ref().is_some_and(|backend| !backend.reads_images()) {
            return Err(Error::new(ErrorCode::Unsupported, "this session's model reads no images"));
        }
        self.env().write_image(self.id(), data.into()).await
    }

    /// The data of an image that this session has stored.
    pub async fn read_image(&self, image: &Image) -> Result<Vec<u8>, Error> {
        self.env().read_image(self.id(), image).await
    }
}
