# Makes up a star field of side x side tiles, each pixels wide: writes stars.tbl and headers/, and prints the commands
# that draw the tiles into raw/.
BEGIN {
    srand(7)
    scale = 0.0004 # degrees per pixel
    step = 0.8 * pixels * scale
    printf "|%12s|%12s|%12s|\n", "ra", "dec", "flux" >"stars.tbl"
    for (star = 0; star < 150 * side * side; star++) {
        radius = side * step * 0.7 * (star % 2 ? sqrt(rand()) : rand() ^ 2)
        angle = star % 2 ? 6.283 * rand() : 3.1416 * (star % 4) / 2 + 14 * radius / (side * step) + rand() / 2
        printf " %12.6f %12.6f %12.3f\n", 150 + radius * cos(angle), radius * sin(angle), 20 / (rand() + 0.01) >"stars.tbl"
    }
    for (tile = 0; tile < side * side; tile++) {
        name = sprintf("%04d", tile)
        header = "headers/" name
        printf "SIMPLE  = T\nBITPIX  = -64\nNAXIS   = 2\nNAXIS1  = %d\nNAXIS2  = %d\n", pixels, pixels >header
        printf "CTYPE1  = \047RA---TAN\047\nCTYPE2  = \047DEC--TAN\047\nEQUINOX = 2000\n" >header
        printf "CRVAL1  = %f\n", 150 + (tile % side - (side - 1) / 2) * step >header
        printf "CRVAL2  = %f\n", (int(tile / side) - (side - 1) / 2) * step >header
        printf "CRPIX1  = %f\nCRPIX2  = %f\n", pixels / 2, pixels / 2 >header
        printf "CDELT1  = %f\nCDELT2  = %f\nCROTA2  = %f\nEND\n", -scale, scale, 6 * rand() - 3 >header
        close(header)
        glow = 20 + 10 * rand()
        printf "mMakeImg -n 0.3 -b %f %f %f %f", glow, glow, glow, glow
        printf " -t stars.tbl flux 4 equ 2000 1 flux gaussian %s raw/%s.fits\n", header, name
    }
}
